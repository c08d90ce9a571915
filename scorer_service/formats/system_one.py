"""The System One format: POST /v1/systemone."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from scorer_service.errors import FieldPath, Problem, Reason, ScorerError
from scorer_service.formats.json_bodies import (
    Content,
    ContentValue,
    Json,
    Shape,
    by_level,
    by_name,
    from_content,
    to_content,
    validate,
)
from scorer_service.intake.limits import MAX_LEVELS
from scorer_service.v1 import scorer_pb2 as pb

ERRORS = {
    "INVALID_REQUEST": (422, "value_error"),
    "TOO_MANY_TOKENS": (422, "max_tokens_exceeded"),
    "REQUEST_TOO_LARGE": (422, "body_too_large"),
    "UNKNOWN_MODEL": (422, "unknown_model"),
    "UNKNOWN_CLASSIFIER": (404, "not_found_error"),
    "UNAUTHENTICATED": (401, "authentication_error"),
    "INSUFFICIENT_CREDIT": (402, "insufficient_credit"),
    "PERMISSION_DENIED": (403, "permission_error"),
    "NO_ROUTE": (404, "not_found_error"),
    "WRONG_METHOD": (405, "api_usage_error"),
    "UPLOAD_TIMEOUT": (408, "timeout_error"),
    "RATE_LIMITED": (429, "rate_limit_error"),
    "OVERLOADED": (429, "rate_limit_error"),
    "OUT_OF_MEMORY": (529, "system_overloaded"),
    "ENGINE_FAILURE": (500, "api_error"),
    "INTERNAL": (500, "api_error"),
    "UNAVAILABLE": (503, "service_unavailable"),
    "DEADLINE_EXCEEDED": (504, "timeout_error"),
}
STATUSES: Mapping[str, int] = {reason: status for reason, (status, _) in ERRORS.items()}


class ChoiceQuestion(Shape):
    type: Literal["choice"]
    instructions: Content | None = None
    criteria: dict[str, Content | None] = Field(fail_fast=True)


class NoulCriteria(Shape):
    true: Content | None = None
    false: Content | None = None


class NoulQuestion(Shape):
    type: Literal["noul"]
    instructions: Content | None = None
    criteria: NoulCriteria | None = None


class ScoreQuestion(Shape):
    type: Literal["score"]
    instructions: Content | None = None
    # The scorer checks this too, but a long list would outgrow its size limit on the way there.
    criteria: list[Content] = Field(max_length=MAX_LEVELS, fail_fast=True)


Question = Annotated[ChoiceQuestion | NoulQuestion | ScoreQuestion, Field(discriminator="type")]


class SystemOneRequest(Shape):
    model: str = Field(min_length=1)
    state: Content
    questions: dict[str, Question] = Field(fail_fast=True)


class ChoiceAnswer(Shape):
    type: Literal["choice"] = "choice"
    choice: str
    probabilities: dict[str, float]
    confidence: float


class NoulAnswer(Shape):
    type: Literal["noul"] = "noul"
    noul: float


class ScoreAnswer(Shape):
    type: Literal["score"] = "score"
    score: float
    probabilities: dict[str, float]
    confidence: float
    legend: dict[str, ContentValue]


class SystemOneUsage(Shape):
    input_tokens: int
    output_tokens: int = 0


class SystemOneResponse(Shape):
    model: str
    answers: dict[str, ChoiceAnswer | NoulAnswer | ScoreAnswer]
    usage: SystemOneUsage


REQUEST, RESPONSE = SystemOneRequest, SystemOneResponse
EXAMPLE: Json = {
    "model": "default",
    "state": "The parcel arrived with a cracked screen.",
    "questions": {
        "damaged": {"type": "noul", "instructions": "Was the item damaged?"},
        "team": {
            "type": "choice",
            "instructions": "Which team should handle this?",
            "criteria": {"returns": "Broken or wrong items", "billing": None},
        },
        "mood": {"type": "score", "instructions": "How upset?", "criteria": ["calm", "furious"]},
    },
}


def to_rpc(body: Json) -> pb.EvaluateRequest:
    if "assets" in body:
        problem = Problem(("assets",), "this service reads text only", "extra_forbidden")
        raise ScorerError(Reason.INVALID_REQUEST, [problem])
    request = validate(SystemOneRequest, body)
    return pb.EvaluateRequest(
        model=request.model,
        state=to_content(request.state),
        questions=questions_to_rpc(request.questions),
    )


def questions_to_rpc(questions: Mapping[str, Question]) -> list[pb.Question]:
    return [_question(id_, question) for id_, question in questions.items()]


def _question(id_: str, question: Question) -> pb.Question:
    message = pb.Question(id=id_, instructions=to_content(question.instructions))
    if question.type == "choice":
        message.choice.SetInParent()
        add_option = message.choice.options.add
        for name, description in question.criteria.items():
            option = add_option(name=name)
            if isinstance(description, str):  # In place: a body can hold 260,000 of these.
                option.description.text = description
            elif content := to_content(description):
                option.description.CopyFrom(content)
    elif question.type == "score":
        message.score.CopyFrom(pb.Score(levels=filter(None, map(to_content, question.criteria))))
    else:
        sides = question.criteria or NoulCriteria()
        message.yes_no.CopyFrom(pb.YesNo(yes=to_content(sides.true), no=to_content(sides.false)))
    return message


def question_as_json(message: pb.Question) -> Json:
    """The reverse, for recordings."""

    def content(owner: Any, field: str) -> ContentValue | None:
        return from_content(getattr(owner, field)) if owner.HasField(field) else None

    criteria: object = {
        "true": content(message.yes_no, "yes"),
        "false": content(message.yes_no, "no"),
    }
    kind = "noul"
    if message.HasField("choice"):
        kind, criteria = (
            "choice",
            {o.name: content(o, "description") for o in message.choice.options},
        )
    elif message.HasField("score"):
        kind, criteria = "score", list(map(from_content, message.score.levels))
    return {"type": kind, "instructions": content(message, "instructions"), "criteria": criteria}


def from_rpc(body: Json, response: pb.EvaluateResponse) -> SystemOneResponse:
    return SystemOneResponse(
        model=response.model,
        answers={answer.id: answer_from_rpc(answer) for answer in response.answers},
        usage=SystemOneUsage(input_tokens=response.usage.input_tokens),
    )


def answer_from_rpc(answer: pb.Answer) -> ChoiceAnswer | NoulAnswer | ScoreAnswer:
    choice, score = answer.choice, answer.score
    if answer.HasField("choice"):
        return ChoiceAnswer(
            choice=choice.choice, probabilities=by_name(choice), confidence=choice.confidence
        )
    if answer.HasField("score"):
        return ScoreAnswer(
            score=score.score,
            probabilities=by_level(score),
            confidence=score.confidence,
            legend={str(index): from_content(level) for index, level in enumerate(score.legend)},
        )
    return NoulAnswer(noul=answer.yes_no.yes)


def locate(request: pb.EvaluateRequest, path: FieldPath) -> FieldPath:
    match path:
        case ("questions", int(index), "choice" | "score" | "yes_no", *_):
            return "questions", request.questions[index].id, "criteria"
        case ("questions", int(index), *rest):
            return "questions", request.questions[index].id, *rest
    return path


def error_body(refusal: ScorerError, status: int) -> Json:
    _, error_type = ERRORS[refusal.reason]
    if status != 422:
        return {"detail": {"error_type": error_type, "message": str(refusal)}}
    invalid = refusal.reason == "INVALID_REQUEST"
    return {
        "detail": [
            {"loc": ["body", *path], "msg": message, "type": kind if invalid else error_type}
            for path, message, kind in refusal.problems
        ]
    }
