"""A checked request, with all content as the text that the model will read."""

import enum
from dataclasses import dataclass, field
from typing import Literal


class Kind(enum.StrEnum):
    CHOICE = "choice"
    YES_NO = "yes_no"
    SCORE = "score"


# How content was sent. Only a checkpoint's own prompt tells these apart.
Form = Literal["text", "json", "absent"]
# Those that a setting or a request can name.
ReadoutName = Literal[
    "auto", "question_first", "state_first", "shortlist", "names", "balanced", "plain"
]


class JsonText(str):
    """A state that was sent as JSON."""


@dataclass(frozen=True, order=True)
class Option:
    """An option of a choice, a side of a yes-or-no question, or a level, which has no name."""

    name: str
    description: str
    form: Form = field(default="text", compare=False)


@dataclass(frozen=True)
class Question:
    """It has no id, so an id cannot reach a prompt."""

    kind: Kind
    instructions: str
    options: tuple[Option, ...]  # Yes comes before No, and levels run from low to high.
    form: Form = field(default="text", compare=False)  # Of the instructions.
    # Shown with no line quoted, as the fits of format 1 were made. No request can set it.
    verbatim: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Request:
    state: str
    questions: tuple[Question | str, ...]  # A string names a classifier, as NAME or NAME@VERSION.
    temperature: float = 1.0
    max_tokens: int | None = None  # The caller's own limit on the tokens of all prompts.
    returns_prompts: bool = False
    readout: str | None = None  # Naming one sets the fits aside.
    ids: tuple[str, ...] = ()  # Only to tell a caller that a fit was narrowly missed.
    scan: bool = False
    part_tokens: int | None = None
