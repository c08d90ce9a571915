import itertools
import math

import pytest

from scorer_service.v1 import scorer_pb2 as pb
from tests.bodies import rpc, rpc_choice

BALANCED, PLAIN = "READOUT_BALANCED", "READOUT_PLAIN"
LEVELS = {"score": {"levels": [{"text": "low"}, {"text": "low"}, {"text": "high"}]}}


def by_name(answer):
    return {option.name: option.probability for option in answer.choice.probabilities}


def test_no_order_of_the_options_changes_a_balanced_answer(real):
    questions = [rpc_choice(*names) for names in itertools.permutations(["bus", "tram", "boat"])]
    first, *others = map(by_name, real.evaluate(rpc(*questions, readout=BALANCED)).answers)
    assert others == [pytest.approx(first, abs=1e-5)] * 5
    first, *others = map(by_name, real.evaluate(rpc(*questions, readout=PLAIN)).answers)
    assert others[-1] != pytest.approx(first, abs=0.01)


def test_a_liking_for_the_first_place_cancels_and_the_tie_goes_to_the_first_listed(scripted):
    scripted.engine.scores = lambda prompt: [math.log(0.9), math.log(0.05)]
    [answer] = scripted.evaluate(rpc(rpc_choice("z", "a"), readout=BALANCED)).answers
    assert (by_name(answer), answer.choice.choice) == ({"z": 0.5, "a": 0.5}, "z")
    assert answer.readout == pb.READOUT_BALANCED


@pytest.mark.parametrize(
    ("question", "liked", "read"),
    [
        (rpc_choice("m", "z", "a"), "z", lambda answer: by_name(answer)["z"]),
        (LEVELS, "high", lambda answer: answer.score.probabilities[2]),
    ],
)
def test_a_real_preference_survives(scripted, tokenizer, question, liked, read):
    def scores(prompt):
        lines = tokenizer.decode(prompt.token_ids).rpartition("Text:")[2].splitlines()
        labels = [tokenizer.decode(ids).strip() for ids in prompt.labels]
        return [-0.1 if f"{label}. {liked}" in lines else -5 for label in labels]

    scripted.engine.scores = scores
    assert read(scripted.evaluate(rpc(question, readout=BALANCED)).answers[0]) > 0.9
    assert len(scripted.engine.prompts) == 2


def test_usage_and_ids_are_the_first_prompts_and_label_mass_is_the_mean(scripted):
    masses = iter([0.1, 0.3])
    scripted.engine.scores = lambda prompt: [math.log(next(masses))] * 2
    request = rpc(rpc_choice("z", "a"), readout=BALANCED, return_prompt_token_ids=True)
    response = scripted.evaluate(request)
    [answer], first = response.answers, scripted.engine.prompts[0]
    assert tuple(answer.prompt_token_ids) == first.token_ids
    assert [tuple(label.ids) for label in answer.label_token_ids] == list(first.labels[::-1])
    assert response.usage.input_tokens == len(first.token_ids)
    assert answer.label_mass == pytest.approx(0.4)


def test_yes_or_no_is_read_once_as_in_the_plain_readout(scripted):
    for readout in (BALANCED, PLAIN):
        scripted.evaluate(rpc({"yes_no": {"yes": {"text": "late"}}}, readout=readout))
    balanced, plain = scripted.engine.prompts
    assert balanced == plain


@pytest.mark.parametrize(
    "names",
    [
        ["2 days", "5 days", "10 days"],
        ["billing", "None of the above", "technical"],
        ["-10", "-2", "0.25", "0.5", "999", "1,000"],
        ["item-2", "Item-10"],
        ["Eagle", "eagle", "éclair", "ferry"],
    ],
)
def test_balanced_sorts_as_people_do(scripted, tokenizer, names):
    scripted.evaluate(rpc(rpc_choice(*names[::-1]), readout=BALANCED))
    lines = tokenizer.decode(scripted.engine.prompts[0].own).splitlines()
    assert [line[3:] for line in lines if line[1:3] == ". "] == names
