"""Which engine a model gets. No family is listed anywhere: a check decides."""

import asyncio
import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scorer_service.engine.contract import Prompt
from scorer_service.engine.hooks import attention
from scorer_service.errors import SetupError
from scorer_service.models import check
from scorer_service.models.engines import start_engine
from tests.tiny_models import FAMILIES, SHAPE, randomise, tiny_model

PROMPT = Prompt(tuple(range(3, 20)), tuple(range(20, 30)), ((1,), (2,)))


def engine_for(model, wanted="auto"):
    """Its name, once it has given what transformers gives."""
    expected = model(torch.tensor([PROMPT.token_ids])).logits[0, -1].log_softmax(-1)[1:3]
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
    model = model_with("mistral", sliding_window=3 * check.CHUNK_TOKENS)
    tokens = tuple(token % 60 for token in range(300))
    engine, name = start_engine("auto", lambda: copy.deepcopy(model))
    [result] = asyncio.run(engine.score([Prompt(tokens[:200], tokens[200:], ((1,),))], ""))
    expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)[1]
    assert (name, result.log_probs[0]) == ("tree", pytest.approx(expected.item(), abs=1e-4))
