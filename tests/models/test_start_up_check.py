"""Which engine a model gets. No family is listed anywhere: a check decides."""

import asyncio
import copy
import logging
import re
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from scorer_service.engine.contract import Prompt
from scorer_service.engine.hooks import attention, delta_rule, dense, kernels, packed_attention
from scorer_service.engine.hooks.kernels import Kernels
from scorer_service.errors import SetupError
from scorer_service.models import check, engines, speed_up
from scorer_service.models.engines import start_engine
from tests.engine.test_tree_matches_reference import plain_varlen
from tests.tiny_models import FAMILIES, SHAPE, randomise, tiny_model

PROMPT = Prompt(tuple(range(3, 20)), tuple(range(20, 30)), ((1,), (2,)))


def engine_for(model, wanted="auto", before=lambda: None):
    """Its name, once it has given what transformers gives."""
    expected = model(torch.tensor([PROMPT.token_ids])).logits[0, -1].log_softmax(-1)[1:3]
    before()
    engine, name = start_engine(wanted, lambda: copy.deepcopy(model))

    async def score():
        try:
            return await engine.score([PROMPT], "")
        finally:
            await engine.aclose()

    assert asyncio.run(score())[0].log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    return name


@pytest.mark.parametrize("family", [*FAMILIES, "olmo2", "cohere", "starcoder2", "gpt_neox", "gpt2"])
def test_a_family_gets_the_tree_whether_or_not_we_have_met_it(family):
    assert engine_for(tiny_model(family)) == "tree"


def model_with(model_type, **settings):
    return randomise(
        AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE | settings))
    )


LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ("phi3", {"rope_parameters": LONG_ROPE}, "longrope"),
        ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 48}, "chunked_attention"),
        ("bloom", {}, "attention interface"),
    ],
)
def test_auto_says_why_it_uses_the_reference_and_tree_refuses(model_type, settings, cause, caplog):
    model = model_with(model_type, **settings)
    assert engine_for(model) == "reference"
    assert cause in caplog.text
    with pytest.raises(SetupError, match=cause):
        engine_for(model, "tree")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_kernel_that_is_silently_wrong_is_caught(monkeypatch, dtype):
    right = attention.TreeAttention.__call__
    monkeypatch.setattr(attention.TreeAttention, "__call__", lambda *a: right(*a).roll(1, 1))
    with pytest.raises(SetupError, match="differ from those of plain passes"):
        start_engine("tree", lambda: tiny_model("llama").to(dtype))


def test_a_window_longer_than_the_check_is_still_kept():
    model = model_with("mistral", sliding_window=3 * check.CPU_STEM_TOKENS)
    tokens = tuple(token % 60 for token in range(300))
    engine, name = start_engine("auto", lambda: copy.deepcopy(model))
    [result] = asyncio.run(engine.score([Prompt(tokens[:200], tokens[200:], ((1,),))], ""))
    expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)[1]
    assert (name, result.log_probs[0]) == ("tree", pytest.approx(expected.item(), abs=1e-4))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_faulty_stand_in_is_caught(monkeypatch, stored):
    monkeypatch.setattr(speed_up, "_agree", lambda *_: True)
    monkeypatch.setattr(dense.GatedMlp, "forward", lambda _, x: x)
    with pytest.raises(SetupError, match="differ from those of plain passes"):
        start_engine("tree", lambda: tiny_model("llama").to(stored), torch.float32)


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma3", "granite-hybrid", "gpt-oss"])
def test_a_model_that_is_widened_is_checked_in_float32_and_one_layer_at_a_time(family):
    model, widened = tiny_model(family).bfloat16(), []
    layers = model.model.layers
    weights = [next(layer.parameters()) for layer in layers]
    layers[1].register_forward_hook(
        lambda *_: widened.append([weight.itemsize for weight in weights])
    )
    assert start_engine("tree", lambda: model, torch.float32)[1] == "tree"
    assert widened[0] == [2, 4, 2]


def test_a_fault_past_a_kernels_first_block_is_caught(monkeypatch):
    right = delta_rule._one_run

    def wrong(*inputs):
        output, end = right(*inputs)
        output[delta_rule.CPU_BLOCK_TOKENS + 1 :] = 0
        return output, end

    monkeypatch.setattr(delta_rule, "_one_run", wrong)
    with pytest.raises(SetupError, match="differ from those of plain passes"):
        start_engine("tree", lambda: tiny_model("qwen3.5"))


def failing(*_, **__):
    raise RuntimeError("no kernel image")


def wrong_on_single_tokens(window):
    def kernel(*inputs, **options):
        output, totals = plain_varlen(*inputs, **options)
        longest_query = inputs[5]
        return -output if (longest_query, options["window_size"]) == (1, window) else output, totals

    return kernel


@pytest.fixture
def gpu_kernels(monkeypatch):
    """Stands in for a GPU's two kernels. transformers binds the delta rule too."""

    def script(varlen, fla_works):
        rule = Mock(wraps=delta_rule.torch_delta_rule if fla_works else failing)
        monkeypatch.setattr(kernels, "fla_delta_rule", rule)
        monkeypatch.setattr(Kernels, "for_model", lambda _: Kernels(True, rule))
        monkeypatch.setattr(packed_attention, "varlen_attn", varlen)
        if not fla_works:
            monkeypatch.setitem(sys.modules, "fla", SimpleNamespace(chunk_gated_delta_rule=failing))
            monkeypatch.setitem(hub_kernels._PACKAGE_SUPPORTED_DEVICES, "fla", ("cpu",))
            own = modeling_qwen3_5.torch_chunk_gated_delta_rule
            bind = hub_kernels.use_kernel_func_from_hub_with_fallback(
                "chunk_gated_delta_rule", "fla"
            )
            bound = bind(lambda *inputs, **options: own(*inputs, **options))
            monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", bound)

    return script


@pytest.mark.parametrize(
    ("varlen", "fla_works", "dropped"),
    [
        (plain_varlen, True, []),
        (plain_varlen, False, ["flash-linear-attention"]),
        (failing, True, ["packed attention"]),
        (wrong_on_single_tokens(packed_attention.CAUSAL), True, ["packed attention"]),
        (wrong_on_single_tokens(packed_attention.UNMASKED), True, ["packed attention"]),
        (failing, False, ["flash-linear-attention and packed attention"]),
    ],
)
def test_only_the_kernel_that_fails_is_given_up(gpu_kernels, caplog, varlen, fla_works, dropped):
    caplog.set_level(logging.INFO)
    model = tiny_model("qwen3.5")
    assert engine_for(model, before=lambda: gpu_kernels(varlen, fla_works)) == "tree"
    assert re.findall("slowly, without (.*), because", caplog.text) == dropped
    assert caplog.text.count("compiling") == 1


def test_the_reference_engine_does_without_a_failing_kernel(gpu_kernels):
    model = tiny_model("qwen3.5")
    assert engine_for(model, "reference", lambda: gpu_kernels(failing, False)) == "reference"


def test_a_kernel_that_leaves_cuda_unusable_stops_the_start(gpu_kernels, monkeypatch):
    gpu_kernels(failing, True)
    monkeypatch.setattr(engines, "cuda_is_lost", lambda: True)
    with pytest.raises(SetupError, match=r"no kernel image\nSCORER_ENGINE=reference"):
        start_engine("auto", lambda: tiny_model("qwen3.5"))
