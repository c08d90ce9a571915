"""The Decisions format: POST /v1/decisions."""

import unicodedata
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, field_validator

from scorer_service.errors import FieldPath, Reason, ScorerError
from scorer_service.formats.json_bodies import (
    Content,
    Json,
    Shape,
    by_level,
    by_name,
    to_content,
    validate,
)
from scorer_service.intake.limits import MAX_LEVELS
from scorer_service.v1 import scorer_pb2 as pb

MAX_QUESTIONS = 32
MAX_REQUEST_TOKENS = 2**20

STATUSES: Mapping[str, int] = {
    "INVALID_REQUEST": 400,
    "TOO_MANY_TOKENS": 400,
    "UNAUTHENTICATED": 401,
    "INSUFFICIENT_CREDIT": 402,
    "PERMISSION_DENIED": 403,
    "UNKNOWN_MODEL": 404,
    "UNKNOWN_CLASSIFIER": 404,
    "NO_ROUTE": 404,
    "WRONG_METHOD": 405,
    "UPLOAD_TIMEOUT": 408,
    "REQUEST_TOO_LARGE": 413,
    "RATE_LIMITED": 429,
    "OVERLOADED": 429,
    "ENGINE_FAILURE": 502,
    "INTERNAL": 502,
    "OUT_OF_MEMORY": 503,
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}

T = TypeVar("T")


def _not_blank(value: T) -> T:
    if not (value.strip() if isinstance(value, str) else value):
        raise ValueError("must not be blank")
    return value


def _one_line(name: str) -> str:
    if any(unicodedata.category(char) in ("Cc", "Zl", "Zp") for char in name):
        raise ValueError("must not hold control characters or line breaks")
    return name


Filled = Annotated[Content, AfterValidator(_not_blank)]
Name = Annotated[str, AfterValidator(_not_blank)]


class Option(Shape):
    name: Annotated[Name, AfterValidator(_one_line)]
    description: Content | None = None


class Asked(Shape):
    id: Name
    question: Filled


class ChoiceDecision(Asked):
    type: Literal["choice"]
    options: list[Option] = Field(min_length=2, fail_fast=True)

    @field_validator("options")
    @classmethod
    def _distinct(cls, options: list[Option]) -> list[Option]:
        seen = set()
        for option in options:
            if (folded := option.name.strip().casefold()) in seen:
                raise ValueError(f"{option.name[:60]!r} is used twice, ignoring case and spaces")
            seen.add(folded)
        return options


class ScoreDecision(Asked):
    type: Literal["score"]
    levels: list[Filled] = Field(min_length=2, max_length=MAX_LEVELS, fail_fast=True)


class YesNoDecision(Asked):
    type: Literal["yes_no"]
    yes: Content | None = None
    no: Content | None = None


Decision = Annotated[ChoiceDecision | ScoreDecision | YesNoDecision, Field(discriminator="type")]


class TemplateControls(Shape):
    thinking_mode: Literal["chat"] = "chat"
    enable_thinking: Literal[False] = False


class DecisionsRequest(Shape):
    model: Name
    input: Filled
    questions: list[Decision] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    temperature: float | None = None
    prompt_format_version: int | None = Field(None, ge=1, le=1)
    return_prompt_token_ids: bool = False
    chat_template_kwargs: TemplateControls | None = None
    images: list[Any] | None = Field(None, max_length=0)


class DecisionAnswer(Shape):
    """Fields that do not apply are left out."""

    type: Literal["choice", "score", "yes_no"]
    probabilities: dict[str, float]
    label_mass: float
    choice: str | None = Field(None, exclude_if=lambda value: value is None)
    score: float | None = Field(None, exclude_if=lambda value: value is None)
    prompt_token_ids: list[int] = Field([], exclude_if=lambda value: not value)
    label_token_ids: list[int] = Field([], exclude_if=lambda value: not value)


class DecisionsUsage(Shape):
    prompt_tokens: int
    completion_tokens: int = 0
    total_tokens: int


class DecisionsResponse(Shape):
    object: Literal["decisions"] = "decisions"
    model: str
    prompt_format_version: int
    answers: dict[str, DecisionAnswer]
    usage: DecisionsUsage


REQUEST, RESPONSE = DecisionsRequest, DecisionsResponse
EXAMPLE: Json = {
    "model": "default",
    "input": "The parcel arrived with a cracked screen.",
    "questions": [
        {"id": "damaged", "type": "yes_no", "question": "Was the item damaged?"},
        {
            "id": "team",
            "type": "choice",
            "question": "Which team should handle this?",
            "options": [{"name": "returns", "description": "Broken items"}, {"name": "billing"}],
        },
        {"id": "mood", "type": "score", "question": "How upset?", "levels": ["calm", "furious"]},
    ],
}


def to_rpc(body: Json) -> pb.EvaluateRequest:
    _refuse_other_formats(body)
    request = validate(DecisionsRequest, body)
    return pb.EvaluateRequest(
        model=request.model,
        state=to_content(request.input),
        questions=map(_question, request.questions),
        temperature=request.temperature,
        prompt_format_version=request.prompt_format_version,
        return_prompt_token_ids=request.return_prompt_token_ids,
        max_request_tokens=MAX_REQUEST_TOKENS,
    )


def _refuse_other_formats(body: Json) -> None:
    if "state" in body:
        raise ScorerError(
            Reason.INVALID_REQUEST, "this is a System One body; send it to /v1/systemone"
        )
    if is_openai_body(body):
        problem = "this body is in OpenAI's Decisions format; send it to /openai/v1/decisions"
        raise ScorerError(Reason.INVALID_REQUEST, problem)


def is_openai_body(body: Json) -> bool:
    questions = body.get("questions")
    return isinstance(questions, list) and any(
        "question" not in q
        and (q.get("type") == "predicate" or q.keys() & {"choices", "instructions"})
        for q in questions
        if isinstance(q, dict)
    )


def _question(question: Decision) -> pb.Question:
    message = pb.Question(id=question.id, instructions=to_content(question.question))
    if question.type == "choice":
        for option in question.options:
            message.choice.options.add(name=option.name, description=to_content(option.description))
    elif question.type == "score":
        message.score.levels.extend(filter(None, map(to_content, question.levels)))
    else:
        message.yes_no.CopyFrom(pb.YesNo(yes=to_content(question.yes), no=to_content(question.no)))
    return message


def from_rpc(body: Json, response: pb.EvaluateResponse) -> DecisionsResponse:
    tokens = response.usage.input_tokens
    return DecisionsResponse(
        model=response.model,
        prompt_format_version=response.prompt_format_version,
        answers={answer.id: _answer(answer) for answer in response.answers},
        usage=DecisionsUsage(prompt_tokens=tokens, total_tokens=tokens),
    )


def _answer(answer: pb.Answer) -> DecisionAnswer:
    fields: Json = {"type": answer.WhichOneof("kind"), "label_mass": answer.label_mass}
    if answer.HasField("choice"):
        fields |= {"probabilities": by_name(answer.choice), "choice": answer.choice.choice}
    elif answer.HasField("score"):
        fields |= {"probabilities": by_level(answer.score), "score": answer.score.score}
    else:
        fields |= {"probabilities": {"yes": answer.yes_no.yes, "no": answer.yes_no.no}}
    # The format has room for one id a label.
    if all(len(label.ids) == 1 for label in answer.label_token_ids):
        fields["label_token_ids"] = [label.ids[0] for label in answer.label_token_ids]
    return DecisionAnswer(**fields, prompt_token_ids=list(answer.prompt_token_ids))


def locate(request: pb.EvaluateRequest, path: FieldPath) -> FieldPath:
    match path:
        case ("state",):
            return ("input",)
        case ("questions", index, "instructions"):
            return "questions", index, "question"
        case ("questions", index, "choice" | "score" | "yes_no", *rest):
            return "questions", index, *rest
    return path


def error_body(refusal: ScorerError, status: int) -> Json:
    """Flat, and nested under `error` as well: clients of this format look in either place."""
    error = {
        "message": str(refusal),
        "type": refusal.reason.lower(),
        "param": refusal.problems[0].field or None,
        "code": status,
    }
    return {"object": "error", **error, "error": error}
