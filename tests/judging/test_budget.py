"""The limits on a request's tokens, at their defaults."""

import pytest

from scorer_service.errors import ScorerError
from scorer_service.fits.fit import Correction, Fit, Method
from scorer_service.fits.lookup import Fits
from scorer_service.judging.budget import TokenLimits
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.questions import Kind, Option, Question, Request
from scorer_service.judging.wording import NO, YES
from tests.servers import altered, running

STATE = "word " * 7000


def yes_no(instructions):
    return Question(Kind.YES_NO, instructions, (Option(YES, ""), Option(NO, "")))


def test_many_questions_on_a_long_state_share_one_copy_of_it(scripted):
    questions = {f"q{n}": {"type": "noul", "instructions": f"Is {n} late?"} for n in range(250)}
    body = {"model": "default", "state": STATE, "questions": questions}
    response = scripted.http.post("/v1/systemone", json=body)
    assert response.json()["usage"]["input_tokens"] > 250 * 7000
    assert len({id(prompt.shared) for prompt in scripted.engine.prompts}) == 1


@pytest.mark.parametrize("asked", [{"max_tokens": 2**20}, {"returns_prompts": True}])
def test_a_request_can_have_a_lower_limit(model, asked):
    with pytest.raises(ScorerError, match="once for each question; the limit is 1048576"):
        model.evaluator.plan(Request(STATE, (yes_no("Late?"),) * 250, **asked))


def test_decisions_keeps_its_own_limit(model, scripted):
    questions = [{"id": f"q{n}", "type": "yes_no", "question": "Late?"} for n in range(32)]
    roomy = altered(model, engine=scripted.engine, limits=TokenLimits(40_000, 2**25))
    with running(roomy) as service:
        body = {"model": "default", "input": "word " * 33_000, "questions": questions}
        response = service.http.post("/v1/decisions", json=body)
    assert response.status_code == 400
    assert "the limit is 1048576" in response.text


def test_too_many_tokens_with_the_state_counted_once_are_refused(model):
    with pytest.raises(ScorerError, match="the state counted once; the limit is 1048576"):
        model.evaluator.plan(Request("", (yes_no("1" * 1100),) * 1024))


def test_too_many_options_are_refused_without_tokenising_them(model, monkeypatch):
    texts, parts = [], ChatTokenizer.parts
    monkeypatch.setattr(ChatTokenizer, "parts", lambda own, t: texts.extend(t) or parts(own, t))
    wide = Question(Kind.CHOICE, "", tuple(Option(str(n), "") for n in range(255)))
    with pytest.raises(ScorerError, match="the limit is 1048576"):
        model.evaluator.plan(Request("", (wide,) * 1024))
    assert len(texts) <= 1


def test_the_encoders_tokens_count_where_they_are_all_that_is_read(blending):
    question, correction = yes_no("Late?"), Correction(Method.HEAD, 1)
    fit = Fit("late", question.kind, question, ("encoder",), correction, blending.basis)
    evaluator = altered(blending, fits=Fits([fit])).evaluator
    usage = evaluator.plan(Request("word " * 300, ("late",))).input_tokens
    assert evaluator.plan(Request("word " * 300, ("late",), max_tokens=usage))
    with pytest.raises(ScorerError, match=f"have {usage} tokens in all"):
        evaluator.plan(Request("word " * 300, ("late",), max_tokens=usage - 1))
