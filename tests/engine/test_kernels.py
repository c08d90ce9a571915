"""Each C kernel, in each build that this CPU can run, against plain torch in fp64."""

import random

import pytest
import torch
from torch.nn.functional import normalize, silu

from scorer_service.engine.contract import Prompt
from scorer_service.engine.tree.attention_blocks import Block
from scorer_service.engine.tree.delta_rule import blocked_delta_rule
from scorer_service.engine.tree.x86 import kernels
from tests.tiny_models import CPU, reference_runner, run_job, tiny_model, tree_runner

BUILDS = {
    "avx2": (kernels.AVX2, torch.float32),
    "avx512_vl": (kernels.AVX512, torch.float32),
    "avx512_bf16": (kernels.AVX512_BF16, torch.bfloat16),
}


@pytest.fixture(params=BUILDS)
def built(request):
    if not torch.cpu.get_capabilities().get(request.param):
        pytest.skip(f"this CPU has no {request.param}")
    torch.manual_seed(0)
    flags, dtype = BUILDS[request.param]
    return kernels.build(flags), dtype


def test_products_around_every_block_size(built):
    library, dtype = built
    for outputs, inputs in [(16, 2), (64, 494), (130, 496), (128, 992), (80, 2000)]:
        weight = torch.randn(outputs, inputs).to(dtype)
        product = library.prepare_product(weight)
        for rows in [*range(14), 241]:
            x = torch.randn(inputs, rows).T
            expected = x.to(dtype).double() @ weight.double().T
            torch.testing.assert_close(product(x, None).double(), expected, atol=2e-4, rtol=0)


def test_a_gate_applies_silu_over_its_whole_range(built):
    library, dtype = built
    gate = torch.cat([torch.randn(3, 1000) * 5, torch.linspace(-200, 200, 1000)[None]])
    x = torch.randn_like(gate)
    gated = library.prepare_product(torch.eye(1000, dtype=dtype))(x, gate)
    one_rounding = max(torch.finfo(dtype).eps / 2, 1e-5)
    torch.testing.assert_close(gated, x * silu(gate), rtol=one_rounding, atol=1e-30)


@pytest.mark.parametrize("lengths", [[1], [7, 1, 1, 9], [255, 3, 257], [600]])
@pytest.mark.parametrize(("group", "size"), [(1, 8), (3, 64), (4, 256)])
def test_attention_sees_exactly_its_runs_of_keys(built, lengths, group, size):
    (library, dtype), rng, rows = built, random.Random(0), 45
    sources = [torch.randn(1, 2, 2, length, size).to(dtype) for length in lengths]
    starts = torch.tensor([0, *lengths[:-1]]).cumsum(0).int()
    seen = torch.tensor(
        [[rng.choice([0, n, rng.randint(0, n)]) for n in lengths] for _ in range(rows)]
    )
    seen[:, -1].clamp_(min=1)
    block = Block(slice(rows), sources, starts, (starts + seen).int())
    query = torch.randn(rows, 2 * group, size).to(dtype).float()

    key, value = torch.cat(sources, 3)[0].double().repeat_interleave(group, 1)
    weights = (query.transpose(0, 1).double() @ key.mT * 0.3 + block.mask).softmax(-1)
    mixed = library.attention(query, [s[0] for s in sources], block.starts, block.stops, 0.3)
    # Each weight is rounded once, to the type of the values.
    bound = (weights @ value.abs()) * torch.finfo(dtype).eps / 2 + 2e-5
    assert ((mixed.transpose(0, 1) - weights @ value).abs() <= bound).all()


def test_nan_is_never_hidden(built):
    library, dtype = built
    x = torch.tensor([[1.0, torch.nan]])
    product = library.prepare_product(torch.ones(1, 2, dtype=dtype))
    assert product(x, None).isnan().all()
    assert product(torch.ones(1, 2), x).isnan().all()
    keys_values = torch.ones(2, 1, 3, 8, dtype=dtype)
    keys_values[0, 0, 1, 0] = torch.nan
    runs = torch.tensor([0]).int(), torch.tensor([[3]]).int()
    assert library.attention(torch.ones(1, 1, 8), [keys_values], *runs, 1.0).isnan().all()


@pytest.mark.parametrize("tokens", [1, 70])
def test_the_delta_rule_matches_the_blocked_one(built, tokens):
    query, key = normalize(torch.randn(2, tokens, 3, 24), dim=-1)
    g, beta = -torch.rand(tokens, 3) * torch.tensor([0.01, 1, 300]), torch.rand(tokens, 3)
    inputs = query, key, torch.randn(tokens, 3, 128), g, beta, torch.randn(3, 24, 128)
    result = built[0].delta_rule(*inputs)
    expected = [x.float() for x in blocked_delta_rule(*(x.double() for x in inputs))]
    torch.testing.assert_close(result, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama-biased", "qwen3.5"])
def test_without_a_compiler_torch_gives_the_same_answers(family, monkeypatch):
    monkeypatch.setattr(kernels, "COMPILE", ["no-such-compiler"])
    monkeypatch.setattr(kernels, "build", kernels.build.__wrapped__)
    assert kernels.kernels_for(CPU, torch.float32) is None
    rng, model = random.Random(0), tiny_model(family)
    state, labels = tuple(rng.choices(range(64), k=300)), ((1, 2), (1, 3), (2, 2))
    prompts = [Prompt(tuple(state), tuple(rng.choices(range(64), k=n)), labels) for n in (1, 9, 70)]
    expected = run_job(reference_runner(model), prompts)
    for reading, wanted in zip(run_job(tree_runner(model), prompts, 200), expected, strict=True):
        assert reading.log_probs == pytest.approx(wanted.log_probs, abs=1e-4)
