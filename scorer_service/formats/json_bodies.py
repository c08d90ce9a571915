"""What the JSON formats have in common: strict objects, content, and the form of a format."""

import contextlib
import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Protocol, TypeVar

from pydantic import BaseModel, ConfigDict, PlainValidator, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from scorer_service.errors import FieldPath, Problem, Reason, ScorerError
from scorer_service.intake import strict_json
from scorer_service.intake.limits import MAX_REQUEST_BYTES
from scorer_service.v1 import scorer_pb2 as pb

MAX_MESSAGE_CHARS = 300

_COMPACT = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"))

Json = dict[str, Any]
ContentValue = str | Json | list[Any]


class Format(Protocol):
    """A module that speaks one JSON format."""

    STATUSES: Mapping[str, int]
    EXAMPLE: Json

    @property
    def REQUEST(self) -> type[BaseModel]: ...

    @property
    def RESPONSE(self) -> type[BaseModel]: ...

    def to_rpc(self, body: Json) -> pb.EvaluateRequest:
        """Raises ScorerError where the body breaks the format's own rules."""

    def from_rpc(self, body: Json, response: pb.EvaluateResponse) -> BaseModel: ...

    def locate(self, request: pb.EvaluateRequest, path: FieldPath) -> FieldPath:
        """Where a field of the RPC request stood in the JSON body."""

    def error_body(self, refusal: ScorerError, status: int) -> Json: ...


@contextlib.contextmanager
def located(format_: Format, request: pb.EvaluateRequest) -> Iterator[None]:
    """Name the field of a failed call in the terms of the JSON format."""
    try:
        yield
    except ScorerError as error:
        error.problems = [p._replace(path=format_.locate(request, p.path)) for p in error.problems]
        raise


class Shape(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _report_one_unknown_field(cls, value: Any) -> Any:
        """Like fail_fast on lists and maps, this keeps a body from causing a million errors."""
        known = [field.alias or name for name, field in cls.model_fields.items()]
        if not isinstance(value, dict) or len(value) <= len(known):
            return value
        unknown = next(name for name in value if name not in known)
        return {name: value[name] for name in (*known, unknown) if name in value}


def _check_content(value: object) -> ContentValue:
    """One error in place of the three that a union would give."""
    if not isinstance(value, str | dict | list):
        raise PydanticCustomError("content_type", "Input should be a string, object or array")
    return value


Content = Annotated[
    ContentValue, PlainValidator(_check_content, json_schema_input_type=ContentValue)
]

ShapeT = TypeVar("ShapeT", bound=Shape)


def validate(shape: type[ShapeT], body: Json) -> ShapeT:
    try:
        return shape.model_validate(body)
    except ValidationError as error:
        found = error.errors(include_input=False, include_url=False, include_context=False)
    problems = []
    for problem in found:
        path, message = problem["loc"], problem["msg"][:MAX_MESSAGE_CHARS]
        if path[:1] == ("questions",):  # pydantic puts the question's type in the path.
            path = path[:2] + path[3:]
        if problem["type"] in ("model_type", "model_attributes_type"):  # These name our classes.
            message = "Input should be an object"
        if problem["type"] == "union_tag_not_found":
            message = "needs a type"
        path = _within(body, path) + (path[-1:] if problem["type"] == "missing" else ())
        problems.append(Problem(path, message.removeprefix("Value error, "), problem["type"]))
    raise ScorerError(Reason.INVALID_REQUEST, problems)


def _within(value: Any, path: FieldPath) -> FieldPath:
    """Without the names that pydantic gives to the members of a union."""
    kept = []
    for step in path:
        children = range(len(value)) if isinstance(value, list) else value
        if isinstance(children, range | dict) and step in children:
            kept.append(step)
            value = value[step]
    return tuple(kept)


def to_content(value: ContentValue | None) -> pb.Content | None:
    if value is None:
        return None
    if isinstance(value, str):
        return pb.Content(text=value)
    return pb.Content(json=_COMPACT.encode(value))


def from_content(content: pb.Content) -> ContentValue:
    value: ContentValue = json.loads(content.json) if content.HasField("json") else content.text
    return value


def by_name(choice: pb.ChoiceAnswer) -> dict[str, float]:
    return {option.name: option.probability for option in choice.probabilities}


def by_level(score: pb.ScoreAnswer) -> dict[str, float]:
    return {str(level): probability for level, probability in enumerate(score.probabilities)}


def parse_json(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_REQUEST_BYTES:
        raise too_large()
    try:
        body = strict_json.parse(data.removeprefix(BOM_UTF8))
    except strict_json.BadJson as error:
        raise _malformed(f"the body {error}", error.path) from None
    if not isinstance(body, dict):
        raise _malformed("the body must be a JSON object")
    return body


def _malformed(message: str, path: FieldPath = ()) -> ScorerError:
    return ScorerError(Reason.INVALID_REQUEST, [Problem(path, message, "json_invalid")])


def too_large() -> ScorerError:
    return ScorerError(
        Reason.REQUEST_TOO_LARGE, f"the body is over the limit of {MAX_REQUEST_BYTES} bytes"
    )
