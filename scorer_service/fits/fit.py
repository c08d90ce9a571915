"""What `scorer fit` learned, in the form that serving needs."""

import enum
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field

from scorer_service.judging.ordering import canonical
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.readouts.base import Floats


class Method(enum.StrEnum):
    TEMPERATURE = "temperature"
    TEMPERATURE_AND_BIAS = "temperature_and_bias"
    HEAD = "head"
    TYPE_TEMPERATURE = "type_temperature"


@dataclass(frozen=True, eq=False)
class Correction:
    """probabilities = softmax(scores(inputs) / temperature)"""

    method: Method
    temperature: float
    bias: Floats | None = None  # [options]
    weights: Floats | None = None  # [options, hidden], for a head

    def scores(self, inputs: Floats) -> Floats:
        """Inputs are hidden states for a head, else label scores; the last axis holds one row."""
        scores = inputs if self.weights is None else inputs @ self.weights.T
        return scores if self.bias is None else scores + self.bias


@dataclass(frozen=True)
class Fit:
    name: str  # The question's id in the training data. For people only: matching ignores it.
    correction: Correction
    row_hashes: frozenset[str]
    question: Question | None = None  # Its order is that of the prompt, the bias and the weights.
    readout: str = "balanced"  # What the correction takes its inputs from.

    def identity(self) -> list[object]:
        """All that decides its answers."""
        fitted = self.correction
        arrays = [None if a is None else a.tolist() for a in (fitted.bias, fitted.weights)]
        question = astuple(self.question) if self.question else self.name
        return [question, self.readout, fitted.method, fitted.temperature, arrays]


@dataclass(frozen=True)
class Fits:
    by_question: Mapping[Question, Fit] = field(default_factory=dict)  # By canonical question.
    by_kind: Mapping[Kind, Fit] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Fit]:
        yield from self.by_question.values()
        yield from self.by_kind.values()


@dataclass(frozen=True)
class Basis:
    """What fits were made with. They are wrong for anything else."""

    model: str
    weights: str | None  # A fingerprint; None where the weights are on another server.
    adapter: str | None
    chat_template: str  # A digest.
    prompt_format: int
    readout: str

    def mismatch(self, served: "Basis") -> str | None:
        comparable = self.weights and served.weights
        if self.weights != served.weights if comparable else self.model != served.model:
            return f"other weights ({self.model}) than those of {served.model}"
        if self.adapter != served.adapter:
            return "another adapter" if self.adapter else "no adapter"
        if self.chat_template != served.chat_template:
            return "another chat template"
        if self.prompt_format != served.prompt_format:
            return f"prompt format {self.prompt_format}, not {served.prompt_format}"
        if self.readout != served.readout:
            return f"the {self.readout} readout, not {served.readout} (see SCORER_READOUT)"
        return None


def state_digest(state: str) -> str:
    """Case and spacing do not make a new row."""
    return hashlib.sha256(" ".join(state.casefold().split()).encode()).hexdigest()


def row_hash(digest_of_state: str, question: Question) -> str:
    """Names a training row without storing it."""
    asked = canonical(question)
    options = [[option.name, option.description] for option in asked.options]
    identity = [digest_of_state, asked.kind, asked.instructions, options]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
