"""In fp32 the tree engine gives what plain transformers gives, whatever shares the tree."""

import copy
import functools
import itertools
import platform
import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from scorer_service.engine.contract import Prompt, Tap
from scorer_service.engine.hooks import packed_attention
from scorer_service.engine.hooks.delta_rule import torch_delta_rule
from scorer_service.engine.hooks.kernels import Kernels
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.job import Job
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.models import speed_up
from scorer_service.models.engines import start_engine
from tests.tiny_models import (
    FAMILIES,
    VOCABULARY,
    reference_runner,
    run_job,
    tiny_model,
    tree_runner,
)

TOLERANCE = 1e-4
LETTERS = ((1,), (2,), (3,))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

model_of = functools.cache(tiny_model)


def tokens(rng, count, alphabet=VOCABULARY):
    return tuple(rng.randrange(alphabet) for _ in range(count))


def random_prompts(rng, stems):
    """Few distinct tokens and shared stems, so prompts overlap, nest and repeat."""
    stem = rng.choice(stems)
    state = stem[: rng.choice([len(stem), rng.randrange(len(stem))])]
    prompts = []
    for _ in range(rng.randint(1, 4)):
        token_ids = state + tokens(rng, rng.choice([0, 1, 2, 5, 20]), alphabet=3) or (7,)
        length = rng.choice([1, 1, 2, 3])
        labels = tuple({tokens(rng, length, alphabet=3) for _ in range(4)})
        reusable = rng.choice([0, len(state), len(state), len(token_ids)])
        own, taps = token_ids[reusable:], []
        for _ in range(rng.choice([0, 0, 1, 3]) if own else 0):
            start = rng.randrange(len(own))
            taps.append(Tap(rng.randint(1, 3), start, rng.randint(start + 1, len(own))))
        labels = () if taps and rng.random() < 0.5 else labels
        public = rng.choice([0, min(reusable, 2)])
        prompts.append(Prompt(token_ids[:reusable], own, labels, tuple(taps), public))
    return prompts


def assert_close(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.log_probs == pytest.approx(wanted.log_probs, abs=TOLERANCE)
        np.testing.assert_allclose(result.pooled, wanted.pooled, atol=TOLERANCE, rtol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", FAMILIES)
def test_random_trees_with_arrivals_cancellations_and_eviction(family, seed, device):
    check_random_trees(family, seed, device)


def plain_varlen(query, key, value, row_bounds, key_bounds, *_, scale, window_size, **__):
    """torch's packed kernel as its manual describes it. The real one needs a GPU."""
    outputs, totals = [], []
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    for (a, b), (c, d) in zip(*map(itertools.pairwise, (row_bounds, key_bounds)), strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[a:b], key[c:d]) * scale
        if window_size == (-1, 0):
            scores += torch.full(scores.shape[1:], -torch.inf).triu(d - c - (b - a) + 1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[c:d]))
        totals.append(scores.logsumexp(-1))
    return torch.cat(outputs), torch.cat(totals, 1)


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma4", "gpt-oss"])
def test_the_packed_form_of_attention(family, monkeypatch):
    monkeypatch.setattr(packed_attention, "varlen_attn", kernel := Mock(wraps=plain_varlen))
    check_random_trees(family, 3, "cpu", Kernels(True, torch_delta_rule))
    assert kernel.called


@pytest.mark.parametrize(("family", "chunk_bytes"), [("llama", 0), ("qwen3.5", 150_000)])
def test_work_that_is_cut_to_fit_in_memory(family, chunk_bytes):
    check_random_trees(family, 2, "cpu", chunk_bytes=chunk_bytes)


def check_random_trees(family, seed, device, kernels=None, chunk_bytes=2**30):
    rng = random.Random(seed)
    cache_bytes = [0, 40_000, 150_000, 2**24][seed]
    tree = tree_runner(model_of(family), cache_bytes, torch.device(device), kernels)
    tree.chunk_size.most_bytes = chunk_bytes
    reference = reference_runner(model_of(family))
    stems = [tokens(rng, length) for length in (3, 40, 150)]
    arrivals = [Job(random_prompts(rng, stems), rng.choice("aab")) for _ in range(14)]
    active, checked = [], 0

    while arrivals or active:
        if arrivals and (not active or rng.random() < 0.5):
            active.append(arrivals.pop())
            tree.admit(active[-1])
        running = rng.sample(active, rng.randint(1, len(active)))
        tree.run({job: rng.choice([1, 7, 30, 200]) for job in running})
        for job in list(active):
            finished = not tree.remaining_tokens(job)
            if finished:
                assert_close(job.results(), run_job(reference, job.prompts))
                checked += 1
            if finished or rng.random() < 0.03:
                tree.release(job)
                active.remove(job)
        assert tree.tree.cached_bytes <= cache_bytes

    assert checked >= 7
    tree.drop_cache()
    assert not tree.tree._root.children


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("state_tokens", [63, 64, 65, 255, 257, 700])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3.5"])
def test_cached_states_around_each_block_size(family, state_tokens, device):
    rng = random.Random(state_tokens)
    tree = tree_runner(model_of(family), device=torch.device(device))
    reference = reference_runner(model_of(family))
    state = tokens(rng, state_tokens)
    for question_tokens in (1, 5, 300):
        prompts = [Prompt(state, tokens(rng, question_tokens), LETTERS)]
        assert_close(run_job(tree, prompts), run_job(reference, prompts))


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_identical_prompts_agree_across_chunks_and_requests(family):
    tree = tree_runner(model_of(family))
    prompt = Prompt(tokens(random.Random(0), 20), tokens(random.Random(1), 10), LETTERS)
    results = [result for _ in range(2) for result in run_job(tree, [prompt] * 5, 2)]
    assert_close(results, run_job(reference_runner(model_of(family)), [prompt]) * 10)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_bfloat16_stays_near_float32(family, device):
    rng = random.Random(1)
    state = tokens(rng, 100)
    prompts = [Prompt(state, tokens(rng, 10), LETTERS) for _ in range(8)]
    rounded = tiny_model(family)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    low = run_job(tree_runner(rounded, device=torch.device(device)), prompts, 64)
    full = run_job(reference_runner(rounded.float()), prompts)
    low, full = (torch.tensor([r.log_probs for r in side]).softmax(1) for side in (low, full))
    assert 0 < (low - full).abs().max() < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_short_questions_on_a_long_cached_state_on_cuda(family):
    rng = random.Random(2)
    tree = tree_runner(model_of(family), 2**28, torch.device("cuda"))
    state = tokens(rng, 4000)
    for question_tokens in (220, 240) * 3:
        prompts = [Prompt(state, tokens(rng, question_tokens), LETTERS)]
        assert_close(run_job(tree, prompts), run_job(reference_runner(model_of(family)), prompts))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_weights_are_held_in_16_bits_only_where_that_loses_nothing(monkeypatch, stored):
    monkeypatch.setattr(speed_up, "LARGE_MODEL_WEIGHTS", 0)
    model, prompts = tiny_model("llama-biased").to(stored), [Prompt((1, 2, 3), (4, 5), LETTERS)]
    expected = run_job(reference_runner(copy.deepcopy(model).float()), prompts)
    speed_up.speed_up(model, torch.float32)
    assert_close(run_job(TreeRunner(HookedModel(model), 0), prompts), expected)
    halved = model.model.layers[0].self_attn.q_proj._halved is not None
    assert halved == (stored == torch.bfloat16 and platform.machine() == "x86_64")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gpt-oss"])
def test_the_packed_kernels_pass_the_start_up_check_on_cuda(family):
    _, name = start_engine("tree", lambda: tiny_model(family).to("cuda", torch.bfloat16))
    assert name == "tree"
