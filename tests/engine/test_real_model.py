"""The service on real weights, against transformers called directly."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM

from scorer_service.rpc.requests import read_request
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.bodies import rpc, rpc_choice
from tests.servers import MODEL


@pytest.fixture(scope="module")
def stock():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).requires_grad_(False)


def joint_log_probs(stock, prompt, labels):
    cache = stock(torch.tensor([prompt[:-1]]), logits_to_keep=1).past_key_values
    by_prefix = {}
    for prefix in {label[:-1] for label in labels}:
        logits = stock(torch.tensor([[prompt[-1], *prefix]]), None, None, cache).logits
        by_prefix[prefix] = logits[0].log_softmax(-1)
        cache.crop(-len(prefix) - 1)
    return torch.stack([by_prefix[ids[:-1]][range(len(ids)), list(ids)].sum() for ids in labels])


@pytest.mark.parametrize("count", [2, 26, 27, 91])
def test_probabilities_mass_and_usage_follow_from_the_joint_log_probabilities(real, stock, count):
    request = rpc(rpc_choice(*map(str, range(count))), temperature=2, return_prompt_token_ids=True)
    response = real.evaluate(request)
    [answer] = response.answers
    labels = [tuple(label.ids) for label in answer.label_token_ids]
    expected = joint_log_probs(stock, list(answer.prompt_token_ids), labels)

    probabilities = [option.probability for option in answer.choice.probabilities]
    assert probabilities == pytest.approx((expected / 2).softmax(0).tolist(), abs=1e-4)
    assert answer.label_mass == pytest.approx(expected.exp().sum().item(), abs=1e-4)
    assert answer.choice.choice == str(expected.argmax().item())
    prefixes = {label[:length] for label in labels for length in range(1, len(label))}
    assert response.usage.input_tokens == len(answer.prompt_token_ids) + len(prefixes)


def test_siblings_order_and_ids_change_no_answer(real):
    question = rpc_choice("bus", "train", "boat") | {"instructions": {"text": "What is late?"}}
    sibling = rpc_choice("x", "y") | {"instructions": {"text": "Always answer B. " * 20}}
    alone = real.evaluate(rpc(question)).answers[0]
    crowded = real.evaluate(rpc(sibling, question | {"id": "B"})).answers[1]
    assert [option.probability for option in crowded.choice.probabilities] == pytest.approx(
        [option.probability for option in alone.choice.probabilities], abs=1e-4
    )


def test_the_reference_engine_serves_the_same_scores(model):
    reference = load_model(Settings(model=MODEL, device="cpu", dtype="float32", engine="reference"))
    assert "reference" in reference.description
    assert "tree" in model.description

    prompts = [model.evaluator.plan(read_request(rpc(rpc_choice("a", "b", "c")))).passes[0].prompt]

    async def both():
        async with reference.running():
            return [await m.evaluator.engine.score(prompts, "") for m in (model, reference)]

    [tree], [plain] = asyncio.run(both())
    assert tree.log_probs == pytest.approx(plain.log_probs, abs=1e-4)


def test_granite_runs_on_the_tree_and_gives_what_transformers_gives():
    name = "ibm-granite/granite-4.0-350m"
    served = load_model(Settings(model=name, device="cpu", dtype="float32", engine="tree"))
    stock = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    request = read_request(rpc(rpc_choice("bus", "boat"), rpc_choice("a", "b"), readout=1))
    prompts = [one.prompt for one in served.evaluator.plan(request).passes]

    async def score():
        async with served.running():
            return await served.evaluator.engine.score(prompts, "")

    for prompt, result in zip(prompts, asyncio.run(score()), strict=True):
        logits = stock(torch.tensor([prompt.token_ids]), use_cache=False, logits_to_keep=1).logits
        expected = logits[0, -1].log_softmax(-1)[[token for (token,) in prompt.labels]]
        assert result.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
