"""The default readout, and those that it picks from."""

import asyncio

import numpy as np
import pytest

from scorer_service.judging.catalogue import Readouts
from scorer_service.judging.questions import Kind, Option, Question, Request
from scorer_service.judging.readouts.question_first import one_peak
from tests.bodies import rpc, rpc_choice
from tests.judging.test_names import SIDES, TEXT, TOPICS, choice, probabilities, reading
from tests.servers import ScriptedEngine, altered, running

MANY = [*TOPICS, *(f"room {number}" for number in range(10, 43))]
KIND = Question(Kind.YES_NO, "Kind?", SIDES)
HEAT = Question(Kind.SCORE, "How hot?", tuple(Option("", x) for x in ("cold", "warm", "hot")))


def with_traits(model, encoder=True, **traits):
    old = model.evaluator.readouts
    new = Readouts(old.own, old.traits._replace(**traits), old.encoder if encoder else None)
    return altered(model, readouts=new)


@pytest.mark.parametrize("parameters", [10**8, 3 * 10**9, 10**10, None])
@pytest.mark.parametrize(
    ("question", "short", "long"),
    [
        (choice(*TOPICS[:5]), "state_first", "state_first"),
        (choice(*MANY[:26]), "question_first", "state_first"),
        (KIND, "question_first", "state_first"),
        (HEAT, "question_first", "state_first"),
        (choice(*MANY[:27]), "shortlist", "shortlist"),
    ],
)
def test_what_auto_picks_on_any_size_of_model(blending, parameters, question, short, long):
    model = with_traits(blending, parameters=parameters)
    for state, name in (TEXT, short), (TEXT * 30, long):
        found = reading(model, question, state)
        assert (found.name, found.uses_encoder) == (name, name == "shortlist")


def test_trained_weights_and_small_contexts_keep_the_lettered_prompt(blending):
    assert reading(with_traits(blending, trained=True), KIND).name == "balanced"
    assert reading(with_traits(blending, context_tokens=400), KIND).name == "state_first"


@pytest.mark.parametrize("names", [TOPICS, MANY])
def test_a_long_state_with_many_questions_is_computed_once(blending, names):
    questions = tuple(choice(*names, instructions=f"Topic {n}?") for n in range(5))
    plan = blending.evaluator.plan(Request(TEXT * 100, questions))
    assert len({id(one.prompt.shared) for one in plan.passes if one.prompt.labels}) == 1


def test_the_encoder_changes_nothing_where_the_model_reads_all_options(blending):
    state, languages = "I spent a week in Tokyo eating sushi.", ["english", "japanese", *TOPICS]
    question = choice(*languages, instructions="Which language is this written in?")
    alone = probabilities(with_traits(blending, encoder=False), question, state)
    assert probabilities(blending, question, state) == pytest.approx(alone, abs=1e-5)


@pytest.mark.parametrize("names", [MANY[:20], MANY])
def test_a_real_model_finds_the_topic_in_any_order(blending, names):
    found = probabilities(blending, choice(*names))
    assert np.argmax(found) == 0
    assert probabilities(blending, choice(*names[::-1]))[::-1] == pytest.approx(found, abs=1e-5)


def test_a_shortlist_holds_the_models_favourite_and_leaves_no_option_at_zero(blending, tokenizer):
    def scores(prompt):
        if len(prompt.labels) > 10:  # The first pass. With no state it likes all alike.
            return [-9 + 3 * (bool(prompt.own) and n == 20) for n in range(len(prompt.labels))]
        return [-2.0] * 10

    engine = ScriptedEngine()
    engine.scores = scores
    with running(altered(blending, engine=engine)) as service:
        [answer] = service.evaluate(rpc(rpc_choice(*MANY), state={"text": TEXT})).answers
    last = tokenizer.decode(engine.prompts[-1].own)
    assert answer.choice.choice == sorted(MANY)[20]
    assert f". {answer.choice.choice}\n" in last
    assert ". cooking\n" in last
    found = [option.probability for option in answer.choice.probabilities]
    assert min(found) > 0
    assert sum(sorted(found)[:30]) == pytest.approx(0.08)


def test_a_liking_for_a_name_on_a_blank_text_counts_against_it(blending):
    engine = ScriptedEngine()
    engine.scores = lambda prompt: [-1.0] + [-1.0 if prompt.own else -7.0] * 6
    evaluator = altered(blending, engine=engine).evaluator
    plan = evaluator.plan(Request(TEXT, (choice(*sorted(TOPICS)),), readout="question_first"))
    [answer] = asyncio.run(evaluator.score(plan, ""))
    assert answer.probabilities[1] / answer.probabilities[0] == pytest.approx(np.e)


def test_a_scale_has_one_peak_at_the_mean_level():
    assert np.argsort(-one_peak(np.log([0.45, 0.02, 0.01, 0.02, 0.5]))).tolist() == [2, 3, 1, 4, 0]
    assert one_peak(np.array([-900.0, -900, 0])).tolist() == [-40, -10, 0]


def test_the_wording_that_fits_rest_on(model, tokenizer):
    prompt = reading(model, KIND, "Hi", "question_first").views[0].prompt
    assert tokenizer.decode(prompt.token_ids[prompt.public :]) == (
        ': Kind?\nYes: It is kind\nNo: It is rude\nText: "Hi"\nAnswer:'
    )
    assert sum(prompt.token_ids[: prompt.public]) == 2372391
