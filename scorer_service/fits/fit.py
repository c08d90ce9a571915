"""One version of a classifier, in the form that serving needs."""

import enum
import functools
import hashlib
import json
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import numpy as np

from scorer_service.engine.contract import TunedWeights
from scorer_service.fits.near_copies import NearCopies, sketch_of
from scorer_service.judging.answers import Answer
from scorer_service.judging.catalogue import Readouts
from scorer_service.judging.features.encoder_vector import EncoderVector
from scorer_service.judging.ordering import canonical
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import Floats, Reading, State, joined

NEAREST_ROWS = 3
FAR_LONGER = 2
TUNED = "tuned_encoder"  # The input that a version's own fine-tuned encoder gives.


class Method(enum.StrEnum):
    TEMPERATURE = "temperature"
    TEMPERATURE_AND_BIAS = "temperature_and_bias"
    HEAD = "head"
    TYPE_TEMPERATURE = "type_temperature"
    LEAN = "lean"  # A bias that evens the options out, learned without labels.
    ORDINAL = "ordinal"  # A regression of a scale's level, spread over the levels with one peak.


@dataclass(frozen=True, eq=False)
class Correction:
    """probabilities = softmax(scores(inputs) / temperature)"""

    method: Method
    temperature: float
    bias: Floats | None = None  # [options]
    weights: Floats | None = None  # [options, inputs], for a head or an ordinal fit

    def scores(self, inputs: Floats) -> Floats:
        """Inputs are features, or a readout's scores; the last axis holds one row."""
        scores = inputs if self.weights is None else inputs @ self.weights.T
        return scores if self.bias is None else scores + self.bias


class Scope(NamedTuple):
    """The kind of text that a classifier was made from."""

    vectors: Floats  # [rows, size]: the encoder's, of its training rows.
    least_likeness: float

    def holds(self, vector: Floats) -> bool:
        return bool(likeness(self.vectors @ vector) >= self.least_likeness)


class RowLengths(NamedTuple):
    """Of a version's training rows, in characters."""

    median: int
    long: int  # That of one row in twenty.
    plain: bool  # Whether most were texts, and not JSON.


def likeness(cosines: Floats) -> Floats:
    """The mean of the highest few on the last axis."""
    return np.asarray(np.sort(cosines)[..., -NEAREST_ROWS:].mean(-1))


@dataclass(frozen=True)
class Figures:
    """From rows that were held out."""

    rows: int
    accuracy: float
    nll: float
    calibration_error: float
    precision: float  # What the threshold was chosen for.
    threshold: float | None  # Of confidence. None if no threshold gave that precision.
    # For yes and for no. Where there are these, `threshold` only reports the stricter one.
    side_thresholds: tuple[float | None, ...] = ()
    recall: float | None = None
    within: int = 0


@dataclass(frozen=True)
class Basis:
    """What a fit was made with. It is wrong for anything else."""

    model: str
    weights: str | None  # A fingerprint; None where the weights are on another server.
    adapter: str | None
    chat_template: str  # A digest.
    prompt_format: int
    encoder: str | None = None  # Its name, for people.
    encoder_digest: str | None = None
    precision: str | None = None
    parameters: int | None = None  # It tells two models apart before their weights load.

    def mismatch(self, served: "Basis") -> str | None:
        comparable = self.weights and served.weights
        if self.weights != served.weights if comparable else self.model != served.model:
            return f"other weights ({self.model}) than those of {served.model}"
        if self.adapter != served.adapter:
            return "another adapter" if self.adapter else "no adapter"
        if self.chat_template != served.chat_template:
            return "another chat template or prompt file"
        if self.prompt_format != served.prompt_format:
            return f"prompt format {self.prompt_format}, not {served.prompt_format}"
        if served.precision == "int8" != self.precision:
            return f"another precision ({self.precision or 'not int8'}), and the model runs in int8"
        if self.encoder_digest not in (None, served.encoder_digest):
            return f"another encoder (SCORER_ENCODER={self.encoder})"
        return None


@dataclass(frozen=True, eq=False)
class Fit:
    name: str
    kind: Kind
    # Its order is that of the prompt, the bias and the weights. None if it is for a whole type.
    question: Question | None
    inputs: tuple[str, ...]  # What the correction takes: a readout, or a head's sources.
    correction: Correction
    basis: Basis
    row_hashes: frozenset[str] = frozenset()
    question_id: str = ""  # In the training data.
    figures: Figures | None = None
    scope: Scope | None = None
    version: int = 1
    created: str = ""
    key_order: tuple[str, ...] | None = None  # Of JSON states. None shows them as they are sent.
    near_copies: NearCopies | None = None
    labelled: tuple[int, ...] | None = None  # The options that had labels, if that was recorded.
    tuned: TunedWeights | None = None
    model_labelled: int = 0  # So many of its rows have labels from the model that `basis` names.
    lengths: RowLengths | None = None

    def __str__(self) -> str:
        return f"{self.name}@{self.version}"

    @property
    def title(self) -> str:
        return str(self) if self.question else f"the temperature for every {self.kind} question"

    @property
    def threshold(self) -> float | None:
        return self.figures.threshold if self.figures else None

    @property
    def people_labelled(self) -> int:
        is_lean = self.correction.method is Method.LEAN
        return 0 if is_lean else len(self.row_hashes) - self.model_labelled

    @property
    def reads_language_model(self) -> bool:
        return self.inputs not in (("encoder",), (TUNED,))

    @property
    def method_in_words(self) -> str:
        words = self.correction.method.replace("_", " ")
        if self.correction.weights is None or self.inputs == ("head",):
            return words
        return f"{words} on {' and '.join(self.inputs).replace('_', ' ')}"

    def is_unsure(self, answer: Answer) -> bool:
        sides = self.figures.side_thresholds if self.figures else ()
        threshold = sides[answer.best] if sides else self.threshold
        return threshold is None or answer.confidence < threshold

    def is_too_long(self, state: str) -> bool:
        """In so much more text than it has ever seen, what it looks for can be lost."""
        return bool(self.lengths and len(state) > FAR_LONGER * self.lengths.long)

    def as_trained(self, state: State) -> State:
        return state if self.key_order is None else state.with_keys_in(self.key_order)

    def was_made_from(self, state: State, question: Question) -> bool:
        """From this state, or from a near copy of it."""
        state = self.as_trained(state)
        if row_hash(state.once(state_digest), question) in self.row_hashes:
            return True
        return bool(self.near_copies and self.near_copies.holds(state.once(sketch_of)))

    def answerable(self, readouts: Readouts) -> bool:
        return bool(readouts.own) or not self.reads_language_model

    def read(self, readouts: Readouts, question: Question, state: State) -> Reading:
        as_made = readouts.with_encoder(self.basis.encoder_digest)
        sources = as_made.sources
        if self.tuned and as_made.encoder:
            sources = sources | {TUNED: EncoderVector(as_made.encoder, self.tuned)}
        if self.inputs[0] not in sources:
            return as_made.as_fits_name_it(self.inputs[0]).read(question, state)
        return joined([sources[name].features(question, state) for name in self.inputs])

    def read_scope(self, readouts: Readouts, question: Question, state: State) -> Reading | None:
        as_made = readouts.with_encoder(self.basis.encoder_digest)
        return as_made.sources["encoder"].features(question, state) if self.scope else None

    def why_unsuitable(self, basis: Basis, readouts: Readouts) -> str | None:
        if encoder := readouts.with_encoder(self.basis.encoder_digest).encoder:
            basis = replace(basis, encoder_digest=encoder.digest)
        if not self.reads_language_model:  # The prompt format also says how a state becomes text.
            basis = replace(
                self.basis, prompt_format=basis.prompt_format, encoder_digest=basis.encoder_digest
            )
        elif not readouts.own:
            return None  # It is kept so that its questions are refused, and go to no other fit.
        if mismatch := self.basis.mismatch(basis):
            return f"was made with {mismatch}"
        if not set(self.inputs) <= {*readouts, *readouts.sources, TUNED}:
            return "is a head, which needs hidden states that this engine does not return"
        return None

    @functools.cached_property
    def digest(self) -> str:
        """Of all that decides its answers."""
        fitted, question = self.correction, self.question and astuple(self.question)
        plain: list[object] = [
            self.kind,
            question,
            self.inputs,
            float(fitted.temperature),
            self.threshold,
        ]
        plain.append(self.basis.encoder_digest)
        if self.key_order is not None:  # An older version keeps its digest, so a batch resumes.
            plain += [self.key_order, self.figures and self.figures.side_thresholds]
            plain += [self.tuned and self.tuned.digest, self.lengths]
        digest = hashlib.sha256(json.dumps(plain).encode())
        for array in (fitted.bias, fitted.weights, self.scope and self.scope.vectors):
            digest.update(array.tobytes() if isinstance(array, np.ndarray) else b"")
        return digest.hexdigest()


def state_digest(state: str) -> str:
    """Case and spacing do not make a new row."""
    return hashlib.sha256(" ".join(state.casefold().split()).encode()).hexdigest()


def row_hash(digest_of_state: str, question: Question) -> str:
    """Names a training row without storing it."""
    asked = canonical(question)
    options = [[option.name, option.description] for option in asked.options]
    identity = [digest_of_state, asked.kind, asked.instructions, options]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
