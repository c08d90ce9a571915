"""OpenAI's Decisions format, text only: POST /openai/v1/decisions."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from scorer_service.errors import FieldPath, ScorerError
from scorer_service.formats import decisions
from scorer_service.formats.json_bodies import ContentValue, Json, Shape, to_content, validate
from scorer_service.intake.limits import MAX_LEVELS
from scorer_service.v1 import scorer_pb2 as pb

MAX_QUESTIONS = 400
STATUSES: Mapping[str, int] = decisions.STATUSES


class TextPart(Shape):
    type: Literal["input_text", "output_text"]
    text: str
    prompt_cache_breakpoint: Json | None = None


class RefusalPart(Shape):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class JsonPart(Shape):
    type: Literal["input_json"]
    data: Json | list[Any]


def _as_parts(value: object) -> object:
    if isinstance(value, str):
        return [{"type": "input_text", "text": value}]
    parts = value if isinstance(value, list) else []
    if any(isinstance(part, dict) and part.get("type") == "input_image" for part in parts):
        raise ValueError("this service reads text only")
    return value


Part = Annotated[TextPart | RefusalPart | JsonPart, Field(discriminator="type")]
Parts = Annotated[
    list[Part],
    Field(fail_fast=True),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
]


class Message(Shape):
    type: Literal["message"] = "message"
    role: Literal["user", "developer", "system", "assistant"]
    content: Parts
    phase: str | None = None


class ToolItem(Shape):
    call_id: str
    id: str | None = None
    status: str | None = None


class ToolCall(ToolItem):
    type: Literal["function_call", "custom_tool_call"]
    name: str
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class ToolOutput(ToolItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    output: Parts


def _as_items(value: object) -> object:
    items = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


Item = Annotated[Message | ToolCall | ToolOutput, Field(discriminator="type")]
Items = Annotated[
    list[Item],
    Field(min_length=1, fail_fast=True),
    BeforeValidator(_as_items, json_schema_input_type=str | list[Message | ToolCall | ToolOutput]),
]


class Named(Shape):
    name: str | None = None


class PredicateParam(Named):
    type: Literal["predicate"]
    instructions: Parts


class ChoiceValue(Shape):
    value: str | bool
    description: str | None = None


class ChoiceParam(Named):
    type: Literal["choice"]
    instructions: Parts
    choices: list[ChoiceValue] = Field(min_length=2, fail_fast=True)


class Level(Shape):
    label: str
    description: str | None = None


class ScoreParam(Named):
    type: Literal["score"]
    instructions: Parts
    levels: list[Level] = Field(min_length=2, max_length=MAX_LEVELS, fail_fast=True)


Question = Annotated[PredicateParam | ChoiceParam | ScoreParam, Field(discriminator="type")]


class OpenAIRequest(Shape):
    model: str = Field(min_length=1)
    input: Items
    questions: list[Question] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    # Accepted, and without effect.
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    safety_identifier: str | None = None


class PredicateResult(Named):
    type: Literal["predicate"] = "predicate"
    probability: float


class ChoiceShare(Shape):
    value: str | bool
    probability: float


class ChoiceResult(Named):
    type: Literal["choice"] = "choice"
    choice: str | bool
    confidence: float
    probabilities: list[ChoiceShare]


class LevelShare(Shape):
    label: str
    value: int
    probability: float


class ScoreResult(Named):
    type: Literal["score"] = "score"
    score: float
    confidence: float
    probabilities: list[LevelShare]


class OpenAIUsage(Shape):
    input_tokens: int
    input_tokens_details: dict[str, int] = Field({"cached_tokens": 0, "cache_write_tokens": 0})
    output_tokens: int = 0
    output_tokens_details: dict[str, int] = Field({"reasoning_tokens": 0})
    total_tokens: int


class OpenAIResponse(Shape):
    model: str
    answers: list[PredicateResult | ChoiceResult | ScoreResult]
    usage: OpenAIUsage


REQUEST, RESPONSE = OpenAIRequest, OpenAIResponse
EXAMPLE: Json = {
    "model": "default",
    "input": "The parcel arrived with a cracked screen.",
    "questions": [
        {"type": "predicate", "name": "damaged", "instructions": "Was it damaged?"},
        {
            "type": "choice",
            "instructions": "Which team should handle this?",
            "choices": [{"value": "returns", "description": "Broken items"}, {"value": "billing"}],
        },
        {
            "type": "score",
            "instructions": "How upset?",
            "levels": [{"label": "calm"}, {"label": "furious"}],
        },
    ],
}


def to_rpc(body: Json) -> pb.EvaluateRequest:
    request = validate(OpenAIRequest, body)
    names = [question.name for question in request.questions]
    distinct = len(set(names)) == len(names) and None not in names  # Names are optional here.
    return pb.EvaluateRequest(
        model=request.model,
        state=to_content(_state(request.input)),
        questions=[
            _question(str(question.name if distinct else index), question)
            for index, question in enumerate(request.questions)
        ],
    )


def _state(items: list[Item]) -> ContentValue:
    """A lone user message is its content. Anything more is shown as JSON, never as our chat."""
    if len(items) == 1 and items[0].type == "message" and items[0].role == "user":
        return _joined(items[0].content)
    return list(map(_shown, items))


def _shown(item: Item) -> Json:
    if isinstance(item, Message):
        return {"role": item.role, "content": _joined(item.content)}
    shown = item.model_dump(exclude_none=True, exclude={"id", "output"})
    return shown | {"output": _joined(item.output)} if isinstance(item, ToolOutput) else shown


def _joined(parts: list[Part]) -> ContentValue:
    values = [part.data if isinstance(part, JsonPart) else part.text for part in parts]
    if len(values) == 1:
        return values[0]
    return "\n".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values)


def _question(id_: str, question: Question) -> pb.Question:
    message = pb.Question(id=id_, instructions=to_content(_joined(question.instructions)))
    if question.type == "choice":
        # true and "true" are different choices, so beside a boolean a string keeps its quotes.
        mixed = any(isinstance(choice.value, bool) for choice in question.choices)
        for choice in question.choices:
            name = json.dumps(choice.value, ensure_ascii=False) if mixed else choice.value
            message.choice.options.add(name=name, description=to_content(choice.description))
    elif question.type == "score":
        for level in question.levels:
            message.score.levels.add(text=": ".join(filter(None, [level.label, level.description])))
    else:
        message.yes_no.SetInParent()
    return message


def from_rpc(body: Json, response: pb.EvaluateResponse) -> OpenAIResponse:
    tokens = response.usage.input_tokens
    return OpenAIResponse(
        model=response.model,
        answers=list(map(_answer, body["questions"], response.answers)),
        usage=OpenAIUsage(input_tokens=tokens, total_tokens=tokens),
    )


def _answer(asked: Json, answer: pb.Answer) -> PredicateResult | ChoiceResult | ScoreResult:
    name, choice, score = asked.get("name"), answer.choice, answer.score
    if answer.HasField("choice"):
        shares = {
            option.name: ChoiceShare(value=sent["value"], probability=option.probability)
            for sent, option in zip(asked["choices"], choice.probabilities, strict=True)
        }
        return ChoiceResult(
            name=name,
            choice=shares[choice.choice].value,
            confidence=choice.confidence,
            probabilities=list(shares.values()),
        )
    if answer.HasField("score"):
        levels = [
            LevelShare(label=level["label"], value=index, probability=score.probabilities[index])
            for index, level in enumerate(asked["levels"])
        ]
        return ScoreResult(
            name=name, score=score.score, confidence=score.confidence, probabilities=levels
        )
    return PredicateResult(name=name, probability=answer.yes_no.yes)


def locate(request: pb.EvaluateRequest, path: FieldPath) -> FieldPath:
    match path:
        case ("state",):
            return ("input",)
        case ("questions", index, "choice", "options", *rest):
            return "questions", index, "choices", *rest[:1]
    return path


def error_body(refusal: ScorerError, status: int) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    param, code = refusal.problems[0].field or None, refusal.reason.lower()
    return {"error": {"message": str(refusal), "type": kind, "param": param, "code": code}}
