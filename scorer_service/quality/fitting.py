"""From labelled examples to fits, with an honest before and after."""

import asyncio
import datetime
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis, Correction, Figures, Fit, Method, row_hash, state_digest
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import Floats
from scorer_service.judging.readouts.names import option_text
from scorer_service.quality import learners, observing, selection
from scorer_service.quality.examples import Example, by_question, option_names
from scorer_service.quality.metrics import Metrics, measure
from scorer_service.quality.observing import Advance, plan_for
from scorer_service.quality.selection import SCORES, Candidate, Rows
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.quality.training_rows import TrainingRows, training_rows
from scorer_service.service.evaluator import Evaluator

MIN_ROWS = 20
FEW_ROWS_FOR_AN_OPTION = 5
HEAD_INPUTS = ("encoder", "state_taps", "question_taps")
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Fitted(NamedTuple):
    fit: Fit
    chosen: str  # The method, in words.
    before: Metrics | None = None  # None without labels.
    after: Metrics | None = None
    held_out: Sequence[Outcome] = ()


class _Seen(NamedTuple):
    training: TrainingRows
    rows: Rows
    label_masses: list[float]
    readout: str

    @property
    def examples(self) -> list[Example]:
        return self.training.examples

    def outcomes(self, log_probs: Floats, inputs: Sequence[str] = (SCORES,)) -> list[Outcome]:
        """Of one row from each set of near copies."""
        masses = self.label_masses if SCORES in inputs else [1.0] * len(log_probs)
        return [
            Outcome(self.examples[row], Answer(tuple(np.exp(log_probs[row]).tolist()), masses[row]))
            for row in self.training.copies.distinct
        ]


class Fitter:
    def __init__(
        self,
        evaluator: Evaluator,
        basis: Basis,
        examples: Sequence[Example],
        aim: Aim,
        for_types: bool = False,
    ) -> None:
        """`for_types` also fits a temperature for each type, which replaces a stored one."""
        self._evaluator, self._basis = evaluator, basis
        self._aim, self._for_types = aim, for_types
        # With a temperature for a type, a server's `auto` is `balanced`.
        as_balanced = for_types and evaluator.readout == "auto"
        self._readout = "balanced" if as_balanced else evaluator.unfitted_readout
        self._head_inputs = [name for name in HEAD_INPUTS if name in evaluator.readouts.sources]
        self.notes: list[str] = []
        self._training = self._usable(examples)
        self.groups = [training.examples for training in self._training]
        for group in self.groups:  # Fails now, not after minutes of scoring.
            plan_for(evaluator, max(group, key=lambda e: len(e.state)), self._readout)
            self._require_legible(group)

    def passes(self, labelled: bool = True) -> int:
        """How many steps of progress there will be."""
        more = len(self._head_inputs) if labelled else "encoder" in self._head_inputs
        return sum(len(group) * (1 + more * (len(group) >= MIN_ROWS)) for group in self.groups)

    async def fit(self, advance: Advance) -> list[Fitted]:
        by_kind: dict[Kind, list[_Seen]] = defaultdict(list)
        for training, group in zip(self._training, self.groups, strict=True):
            inputs = self._head_inputs if len(group) >= MIN_ROWS else []
            by_kind[group[0].question.kind].append(await self._observe(training, inputs, advance))
        fitted = []
        for kind, seen in by_kind.items():
            if self._for_types and (for_type := self._fit_type(kind, seen)):
                fitted.append(for_type)
            for one in (one for one in seen if len(one.examples) >= MIN_ROWS):
                fitted.append(await asyncio.to_thread(self._fit_question, one))
        return fitted

    async def fit_leans(self, advance: Advance) -> list[Fitted]:
        """Ignores the labels."""
        fitted, inputs = [], [name for name in self._head_inputs if name == "encoder"]
        for training in self._training:
            seen = await self._observe(training, inputs, advance)
            lean = learners.learn_lean(seen.rows.scores, seen.rows.temperature)
            fitted.append(Fitted(self._version(seen, lean, (SCORES,)), "lean"))
        return fitted

    def _usable(self, examples: Sequence[Example]) -> list[TrainingRows]:
        """For each distinct question that has rows enough."""
        readout = self._evaluator.readouts[self._readout]
        found = [
            training_rows(group, readout.arrange(group[0].question))
            for group in by_question(e for e in examples if len(e.question.options) > 1)
        ]
        groups = [training.examples for training in found]
        self.notes += [note for training in found for note in training.notes]
        for name, count in Counter(g[0].name for g in groups if len(g) < MIN_ROWS).items():
            self.notes.append(
                f"{name}: too few rows for a fit of its own; each question needs {MIN_ROWS}"
                + (f" ({count} different questions have this id)." if count > 1 else ".")
            )
        of_kind = Counter(group[0].question.kind for group in groups)
        few = [group for group in groups if len(group) < MIN_ROWS]
        pooled = {kind for kind, n in of_kind.items() if n >= selection.MIN_QUESTIONS_FOR_A_TYPE}
        if not self._for_types and any(group[0].question.kind in pooled for group in few):
            self.notes.append(
                "--type-temperature fits one temperature for all questions of a type, "
                "including those that are not in this file."
            )
        kinds = pooled if self._for_types else set()
        return [
            training
            for training, group in zip(found, groups, strict=True)
            if len(group) >= MIN_ROWS or group[0].question.kind in kinds
        ]

    def _require_legible(self, group: list[Example]) -> None:
        encoder = self._evaluator.readouts.encoder
        lost = [e for e in group if encoder and not encoder.can_read(e.state)]
        if len(lost) > len(group) / 2:
            other = MULTILINGUAL_ENCODER if self._basis.encoder != MULTILINGUAL_ENCODER else "none"
            raise SetupError(
                f"the encoder {self._basis.encoder} cannot read {len(lost)} of these {len(group)} "
                f"texts, such as {lost[0].place}, so it could not tell what is out of scope. "
                f"Fit and serve with SCORER_ENCODER={other}"
            )
        if lost:
            self.notes.append(
                f"{group[0].name}: the encoder cannot read {len(lost)} texts, such as "
                f"{lost[0].place}. Texts like those will be out of scope."
            )

    async def _observe(self, training: TrainingRows, inputs: list[str], advance: Advance) -> _Seen:
        group = training.examples
        evaluator, first = self._evaluator, group[0]
        readout = self._concrete_readout(group)
        scores, masses = await observing.scores(evaluator, group, readout, advance)
        described = [
            first._replace(state=text, label=place)
            for place, text in enumerate(_descriptions(first.question))
            if text
        ]
        values, described_values = {SCORES: scores}, {}
        for name in inputs:
            longest = max(group + described, key=lambda e: len(e.state))
            if not observing.fits_the_context(evaluator, longest, name):
                advance(len(group))
                continue
            values[name] = await observing.features(evaluator, group, name, advance)
            extra = await observing.features(evaluator, described, name, lambda _: None)
            described_values[name] = extra.reshape(len(described), values[name].shape[1])
        temperature = evaluator.temperatures.for_kind(first.question.kind)
        more = Rows(np.array([e.label for e in described], int), described_values, temperature)
        labels, ordered = np.array([e.label for e in group]), first.question.kind is Kind.SCORE
        rows = Rows(labels, values, temperature, more, training.copies.groups, ordered)
        return _Seen(training, rows, masses, readout)

    def _concrete_readout(self, group: list[Example]) -> str:
        """What `auto` picks for the middle row by length, as its rules may change under a fit."""
        by_length = sorted(group, key=lambda example: len(example.state))
        middle = plan_for(self._evaluator, by_length[len(group) // 2], self._readout)
        try:
            plan_for(self._evaluator, by_length[-1], name := middle.questions[0].reading.name)
        except SetupError:  # The longest row has room only in the readout that it gets itself.
            return plan_for(self._evaluator, by_length[-1], self._readout).questions[0].reading.name
        return name

    def _fit_question(self, seen: _Seen) -> Fitted:
        candidate, correction, log_probs = selection.choose(seen.rows, self._candidates(seen))
        outcomes = seen.outcomes(log_probs, candidate.inputs)
        before = measure(seen.outcomes(seen.rows.log_probs(None)), self._aim)
        after = measure(outcomes, self._aim)
        threshold = after.routing.threshold if after.routing else None
        figures = Figures(
            after.rows,
            after.accuracy,
            after.nll,
            after.calibration_error,
            self._aim.precision,
            threshold,
            tuple(side.threshold for side in after.sides),
            after.wanted_recall,
            after.within,
        )
        unchanged = Correction(Method.TEMPERATURE, seen.rows.temperature)
        fit = replace(
            self._version(seen, correction or unchanged, candidate.inputs), figures=figures
        )
        return Fitted(
            fit, fit.method_in_words if correction else "no change", before, after, outcomes
        )

    def _version(self, seen: _Seen, correction: Correction, inputs: tuple[str, ...]) -> Fit:
        (_, name, _, question, *_), rows, scope = seen.examples[0], seen.rows, None
        encoder = self._evaluator.readouts.encoder
        if encoder and "encoder" in rows.inputs and rows.described:
            # A near copy would make its row look typical, and new texts would all fall short.
            distinct = seen.training.copies.distinct
            kept = [row for row in distinct if encoder.can_read(seen.examples[row].state)]
            vectors = rows.inputs["encoder"][kept or distinct]
            scope = learners.learn_scope(vectors, rows.described.inputs["encoder"])
        return Fit(
            name,
            question.kind,
            question,
            tuple(seen.readout if source == SCORES else source for source in inputs),
            correction,
            self._basis,
            _hashes(seen.examples),
            question_id=name,
            scope=scope,
            created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            key_order=seen.training.key_order,
            near_copies=seen.training.copies.known,
        )

    def _candidates(self, seen: _Seen) -> list[Candidate]:
        """Those that the labels can support. None may make an option impossible."""
        (_, name, _, question, *_), rows = seen.examples[0], seen.rows
        counts = np.bincount(rows.labels, minlength=len(question.options))
        options = list(zip(option_names(question), counts, _descriptions(question), strict=True))
        ruled_out = set() if rows.ordered else {Method.ORDINAL}
        if absent := [option for option, count, _ in options if not count]:
            ruled_out.add(Method.TEMPERATURE_AND_BIAS)
            if not all(count or text for _, count, text in options):
                ruled_out.add(Method.HEAD)
            self.notes.append(
                f"{name}: no row is labelled {', '.join(absent)[:300]}. It stays possible, but the "
                "figures say nothing about it."
            )
        if rare := [option for option, count, _ in options if 0 < count < FEW_ROWS_FOR_AN_OPTION]:
            self.notes.append(
                f"{name}: fewer than {FEW_ROWS_FOR_AN_OPTION} rows are labelled "
                f"{', '.join(rare)[:300]}; the fit may seldom answer so."
            )
        return [
            candidate
            for candidate in selection.CANDIDATES
            if candidate.method not in ruled_out and rows.inputs.keys() >= set(candidate.inputs)
        ]

    def _fit_type(self, kind: Kind, observed: list[_Seen]) -> Fitted | None:
        questions = [question.rows for question in observed]
        if (correction := selection.choose_for_type(questions)) is None:
            self.notes.append(
                f"No temperature was fitted for all {kind} questions: it must clearly win on "
                f"{selection.MIN_QUESTIONS_FOR_A_TYPE} or more different ones."
            )
            return None
        before, after = [], []
        for seen, held_out in zip(observed, selection.held_out_for_type(questions), strict=True):
            before += seen.outcomes(seen.rows.log_probs(None))
            after += seen.outcomes(seen.rows.log_probs(held_out))
        self.notes.append(
            f"A temperature of {correction.temperature:.2f} won on held-out {kind} questions. "
            f"It applies to every {kind} question that has no fit of its own."
        )
        hashes = _hashes([example for group in observed for example in group.examples])
        blends = self._readout in ("names", "shortlist")
        basis = self._basis if blends else replace(self._basis, encoder=None, encoder_digest=None)
        fit = Fit(kind, kind, None, (self._readout,), correction, basis, hashes)
        measured = (measure(outcomes, self._aim) for outcomes in (before, after))
        return Fitted(fit, fit.method_in_words, next(measured), next(measured))


def _descriptions(question: Question) -> list[str]:
    """Each option as a text. "Yes" is no example of a yes."""
    is_sides = question.kind is Kind.YES_NO
    return [option.description if is_sides else option_text(option) for option in question.options]


def _hashes(examples: Sequence[Example]) -> frozenset[str]:
    return frozenset(row_hash(state_digest(e.state), e.question) for e in examples)
