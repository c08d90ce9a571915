"""Classifiers by name: POST /v1/classify."""

from collections import Counter
from collections.abc import Mapping

from pydantic import Field

from scorer_service.errors import FieldPath
from scorer_service.formats import system_one
from scorer_service.formats.json_bodies import Content, Json, Shape, to_content, validate
from scorer_service.intake.limits import MAX_QUESTIONS
from scorer_service.v1 import scorer_pb2 as pb

STATUSES: Mapping[str, int] = system_one.STATUSES
error_body = system_one.error_body


class ClassifyRequest(Shape):
    """A state, and the classifiers to ask about it."""

    state: Content = Field(description="The text, or a JSON object or array.")
    classifiers: list[str] = Field(
        min_length=1,
        max_length=MAX_QUESTIONS,
        fail_fast=True,
        description="Each is NAME for the live version, or NAME@VERSION.",
    )
    model: str = Field("", description="The served model's id or an alias. It may be left out.")


class Verdict(Shape):
    version: int = Field(description="The version that answered.")
    needs_review: bool = Field(description="Whether a person should check this answer.")
    out_of_scope: bool = Field(description="Whether the state is unlike the training rows.")


class ClassifiedChoice(Verdict, system_one.ChoiceAnswer):
    """A classifier's pick of one option."""


class ClassifiedNoul(Verdict, system_one.NoulAnswer):
    """A classifier's yes or no."""


class ClassifiedScore(Verdict, system_one.ScoreAnswer):
    """A classifier's rating."""


class ClassifyResponse(Shape):
    """The classifiers' answers."""

    model: str = Field(description="The id of the model that answered.")
    answers: dict[str, ClassifiedChoice | ClassifiedNoul | ClassifiedScore] = Field(
        description="By name. Two versions of one classifier are each named as they were sent."
    )
    usage: system_one.SystemOneUsage


REQUEST, RESPONSE = ClassifyRequest, ClassifyResponse
# Only a key may learn the served names, so static/docs.js puts them in once it has one.
EXAMPLE: Json = {"state": "I was charged twice.", "classifiers": ["YOUR_CLASSIFIER"]}
ANSWERS = {"choice": ClassifiedChoice, "noul": ClassifiedNoul, "score": ClassifiedScore}


def to_rpc(body: Json) -> pb.EvaluateRequest:
    request = validate(ClassifyRequest, body)
    questions = (pb.Question(id=name, classifier=name) for name in request.classifiers)
    return pb.EvaluateRequest(
        model=request.model, state=to_content(request.state), questions=questions
    )


def from_rpc(body: Json, response: pb.EvaluateResponse) -> ClassifyResponse:
    uses = Counter(answer.verdict.classifier for answer in response.answers)
    answers: Json = {}
    for answer in response.answers:
        plain, verdict = system_one.answer_from_rpc(answer), answer.verdict
        flags = {name: getattr(verdict, name) for name in Verdict.model_fields}
        name = verdict.classifier if uses[verdict.classifier] == 1 else answer.id
        answers[name] = ANSWERS[plain.type](**dict(plain), **flags)
    usage = system_one.SystemOneUsage(input_tokens=response.usage.input_tokens)
    return ClassifyResponse(model=response.model, answers=answers, usage=usage)


def locate(request: pb.EvaluateRequest, path: FieldPath) -> FieldPath:
    return ("classifiers", *path[1:2]) if path[:1] == ("questions",) else path
