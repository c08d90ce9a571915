"""A checked request, with all content as the text that the model will read."""

import enum
from dataclasses import dataclass

MAX_REQUEST_BYTES = 2 * 2**20
MAX_JSON_DEPTH = 64
MAX_QUESTIONS = 1024
MAX_OPTIONS = 255
MAX_LEVELS = 10
MAX_DISTINCT_TOKENS = 2**20


class Kind(enum.StrEnum):
    CHOICE = "choice"
    YES_NO = "yes_no"
    SCORE = "score"


@dataclass(frozen=True, order=True)
class Option:
    """An option of a choice, a side of a yes-or-no question, or a level, which has no name."""

    name: str
    description: str


@dataclass(frozen=True)
class Question:
    """It has no id, so an id cannot reach a prompt."""

    kind: Kind
    instructions: str
    options: tuple[Option, ...]  # Yes comes before No, and levels run from low to high.


@dataclass(frozen=True)
class Request:
    state: str
    questions: tuple[Question, ...]
    temperature: float = 1.0
    max_tokens: int | None = None  # The caller's own limit on the tokens of all prompts.
    returns_prompts: bool = False
