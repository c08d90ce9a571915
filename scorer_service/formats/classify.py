"""Classifiers by name, and scanning: POST /v1/classify."""

from collections import Counter
from collections.abc import Mapping

from pydantic import Field

from scorer_service.errors import FieldPath, Problem, Reason, ScorerError
from scorer_service.formats import system_one
from scorer_service.formats.json_bodies import Content, Json, Shape, to_content, validate
from scorer_service.intake.limits import MAX_PART_TOKENS, MAX_QUESTIONS, MIN_PART_TOKENS
from scorer_service.v1 import scorer_pb2 as pb

STATUSES: Mapping[str, int] = system_one.STATUSES
error_body = system_one.error_body


class ClassifyRequest(Shape):
    """A state, and either the classifiers or the questions to ask about it."""

    state: Content = Field(description="The text, or a JSON object or array.")
    classifiers: list[str] = Field(
        default_factory=list,
        min_length=1,
        max_length=MAX_QUESTIONS,
        fail_fast=True,
        description="Each is NAME for the live version, or NAME@VERSION.",
    )
    questions: dict[str, system_one.Question] = Field(
        default_factory=dict,
        min_length=1,
        fail_fast=True,
        description="In place of `classifiers`: questions by id, as for /v1/systemone.",
    )
    model: str = Field("", description="The served model's id or an alias. It may be left out.")
    scan: bool = Field(
        False, description="Read the state in overlapping parts, and give each answer a span."
    )
    part_tokens: int | None = Field(
        None,
        ge=MIN_PART_TOKENS,
        le=MAX_PART_TOKENS,
        description="With `scan`: the most tokens of the state in one part.",
    )


class Place(Shape):
    span: tuple[int, int] | None = Field(
        None,
        exclude_if=lambda span: span is None,
        description="Only with `scan`: the start and stop of the part that decided most. They "
        "count from 0, in code points of a text or items of a list.",
    )
    field: str | None = Field(
        None,
        exclude_if=lambda field: field is None,
        description="For an object: the key of the value that `span` counts in. Dots join "
        "nested keys.",
    )


class Verdict(Shape):
    version: int = Field(description="The version that answered.")
    needs_review: bool = Field(description="Whether a person should check this answer.")
    out_of_scope: bool = Field(description="Whether the state is unlike the training rows.")


class PlacedChoice(Place, system_one.ChoiceAnswer):
    """A pick of one option."""


class PlacedNoul(Place, system_one.NoulAnswer):
    """A yes or no."""


class PlacedScore(Place, system_one.ScoreAnswer):
    """A rating."""


class ClassifiedChoice(Verdict, PlacedChoice):
    """A classifier's pick of one option."""


class ClassifiedNoul(Verdict, PlacedNoul):
    """A classifier's yes or no."""


class ClassifiedScore(Verdict, PlacedScore):
    """A classifier's rating."""


Classified = ClassifiedChoice | ClassifiedNoul | ClassifiedScore
Placed = PlacedChoice | PlacedNoul | PlacedScore


class ClassifyResponse(Shape):
    """The answers. Those that a classifier gave have its verdict."""

    model: str = Field(description="The id of the model that answered.")
    answers: dict[str, Classified | Placed] = Field(
        description="By question id, or by classifier name. Two versions of one classifier are "
        "each named as they were sent."
    )
    usage: system_one.SystemOneUsage


REQUEST, RESPONSE = ClassifyRequest, ClassifyResponse
# Only a key may learn the served names, so static/docs.js puts them in once it has one.
EXAMPLE: Json = {"state": "I was charged twice.", "classifiers": ["YOUR_CLASSIFIER"]}
CLASSIFIED: dict[str, type[Placed]] = {
    "choice": ClassifiedChoice,
    "noul": ClassifiedNoul,
    "score": ClassifiedScore,
}
PLACED: dict[str, type[Placed]] = {"choice": PlacedChoice, "noul": PlacedNoul, "score": PlacedScore}


def to_rpc(body: Json) -> pb.EvaluateRequest:
    request = validate(ClassifyRequest, body)
    if bool(request.classifiers) == bool(request.questions):
        kind = "value_error" if request.questions else "missing"
        problem = Problem(("classifiers",), "send either classifiers or questions", kind)
        raise ScorerError(Reason.INVALID_REQUEST, [problem])
    named = [pb.Question(id=name, classifier=name) for name in request.classifiers]
    return pb.EvaluateRequest(
        model=request.model,
        state=to_content(request.state),
        questions=named or system_one.questions_to_rpc(request.questions),
        scan=request.scan,
        part_tokens=request.part_tokens,
    )


def from_rpc(body: Json, response: pb.EvaluateResponse) -> ClassifyResponse:
    uses = Counter(answer.verdict.classifier for answer in response.answers)
    answers = {}
    for answer in response.answers:
        name = answer.verdict.classifier
        answers[name if "classifiers" in body and uses[name] == 1 else answer.id] = _answer(answer)
    usage = system_one.SystemOneUsage(input_tokens=response.usage.input_tokens)
    return ClassifyResponse(model=response.model, answers=answers, usage=usage)


def _answer(answer: pb.Answer) -> Placed:
    fields, span, shapes = dict(system_one.answer_from_rpc(answer)), answer.span, PLACED
    if answer.HasField("span"):
        fields["span"] = span.start, span.stop
        fields["field"] = span.field if span.HasField("field") else None
    if answer.HasField("verdict"):
        fields |= {name: getattr(answer.verdict, name) for name in Verdict.model_fields}
        shapes = CLASSIFIED
    return shapes[fields["type"]](**fields)


def locate(request: pb.EvaluateRequest, path: FieldPath) -> FieldPath:
    if path[:1] == ("questions",) and request.questions[0].HasField("classifier"):
        return "classifiers", *path[1:2]
    return system_one.locate(request, path)
