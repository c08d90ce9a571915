"""Checks an EvaluateRequest. Every caller passes through here, whatever its transport."""

import json
import math
from collections.abc import Iterable, Sized
from typing import get_args

from scorer_service.errors import Reason, ScorerError
from scorer_service.intake import limits, strict_json
from scorer_service.judging.questions import (
    Form,
    JsonText,
    Kind,
    Option,
    Question,
    ReadoutName,
    Request,
)
from scorer_service.judging.wording import NO, PROMPT_FORMAT_VERSION, YES
from scorer_service.v1 import scorer_pb2 as pb

READOUTS = {getattr(pb, f"READOUT_{name.upper()}"): name for name in get_args(ReadoutName)}


def read_request(message: pb.EvaluateRequest) -> Request:
    if (size := message.ByteSize()) > limits.MAX_REQUEST_BYTES:
        problem = f"the request has {size} bytes; the limit is {limits.MAX_REQUEST_BYTES}"
        raise ScorerError(Reason.REQUEST_TOO_LARGE, problem)
    version = message.prompt_format_version
    if message.HasField("prompt_format_version") and version != PROMPT_FORMAT_VERSION:
        raise _invalid("prompt_format_version", f"must be {PROMPT_FORMAT_VERSION}")
    temperature = message.temperature if message.HasField("temperature") else 1.0
    if not 0 < temperature < math.inf:
        raise _invalid("temperature", "must be finite and above 0")
    _check_count(message.questions, "questions", "questions", limits.MAX_QUESTIONS)
    _check_unique((question.id for question in message.questions), "questions[{}].id")
    return Request(
        read_state(message.state),
        tuple(read_question(q, f"questions[{index}]") for index, q in enumerate(message.questions)),
        temperature,
        message.max_request_tokens or None,
        message.return_prompt_token_ids,
        _readout(message),
        tuple(question.id for question in message.questions),
        message.scan,
        _part_tokens(message),
    )


def _part_tokens(message: pb.EvaluateRequest) -> int | None:
    if message.scan and message.return_prompt_token_ids:
        raise _invalid("return_prompt_token_ids", "a scan has a prompt for each part; leave it out")
    if not message.HasField("part_tokens"):
        return None
    if not message.scan:
        raise _invalid("part_tokens", "is the size of a scan's parts; set scan too")
    if message.part_tokens < limits.MIN_PART_TOKENS:
        raise _invalid("part_tokens", f"must be at least {limits.MIN_PART_TOKENS}")
    return message.part_tokens


def read_state(content: pb.Content) -> str:
    return _required_text(content, "state")


def _readout(message: pb.EvaluateRequest) -> str | None:
    if message.readout and message.readout not in READOUTS:
        names = ", ".join(map(pb.Readout.Name, READOUTS))
        raise _invalid("readout", f"must be one of {names}, or be left out")
    return READOUTS.get(message.readout)


def read_question(message: pb.Question, field: str) -> Question | str:
    instructions = _text(message.instructions, f"{field}.instructions")
    form = _form(message.instructions)
    match message.WhichOneof("kind"):
        case "classifier":
            if instructions:
                raise _invalid(f"{field}.instructions", "a classifier has its own; leave them out")
            return message.classifier
        case "choice":
            options = _options(message.choice, f"{field}.choice.options")
            return Question(Kind.CHOICE, instructions, options, form)
        case "score":
            levels = _levels(message.score, f"{field}.score.levels")
            return Question(Kind.SCORE, instructions, levels, form)
        case "yes_no":
            yes = _text(message.yes_no.yes, f"{field}.yes_no.yes")
            no = _text(message.yes_no.no, f"{field}.yes_no.no")
            if not (instructions + yes + no).strip():
                raise _invalid(field, "asks nothing: give instructions, or describe yes or no")
            sides = (
                Option(YES, yes, _form(message.yes_no.yes)),
                Option(NO, no, _form(message.yes_no.no)),
            )
            return Question(Kind.YES_NO, instructions, sides, form)
    raise _invalid(field, "needs one of choice, yes_no, score and classifier")


def _options(choice: pb.Choice, field: str) -> tuple[Option, ...]:
    _check_count(choice.options, field, "options", limits.MAX_OPTIONS)
    options = list(choice.options)  # Each pass over a message makes its objects anew.
    names = [option.name for option in options]
    _check_unique(names, field + "[{}].name")
    descriptions = [
        _text(option.description, f"{field}[{index}].description")
        if option.HasField("description")
        else ""
        for index, option in enumerate(options)
    ]
    return tuple(
        map(Option, names, descriptions, (_form(option.description) for option in options))
    )


def _levels(score: pb.Score, field: str) -> tuple[Option, ...]:
    _check_count(score.levels, field, "levels", limits.MAX_LEVELS)
    return tuple(
        Option("", _required_text(level, f"{field}[{index}]"), _form(level))
        for index, level in enumerate(score.levels)
    )


def _form(content: pb.Content) -> Form:
    return content.WhichOneof("kind") or "absent"


def _required_text(content: pb.Content, field: str) -> str:
    if content.WhichOneof("kind") is None:
        raise _invalid(field, "needs text or json")
    return _text(content, field)


def _text(content: pb.Content, field: str) -> str:
    """JSON is written anew, so that its spacing and escapes cannot change an answer."""
    if content.WhichOneof("kind") != "json":
        return content.text
    try:
        value = strict_json.parse(content.json.encode())
    except strict_json.BadJson as error:
        raise _invalid(field, str(error)) from None
    if not isinstance(value, dict | list):
        raise _invalid(field, "json must be an object or an array; send anything else as text")
    return JsonText(_ENCODER.encode(value))


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False)


def _check_count(items: Sized, field: str, noun: str, most: int) -> None:
    if not 1 <= len(items) <= most:
        raise _invalid(field, f"has {len(items)} {noun}; 1 to {most} are allowed")


def _check_unique(names: Iterable[str], field_pattern: str) -> None:
    seen = set()
    for index, name in enumerate(names):
        if name in seen:
            raise _invalid(field_pattern.format(index), f"{name[:60]!r} is used twice")
        seen.add(name)


def _invalid(field: str, problem: str) -> ScorerError:
    return ScorerError(Reason.INVALID_REQUEST, problem, field)
