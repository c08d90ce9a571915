"""From labelled examples to fits, with an honest before and after."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from scorer_service.errors import ScorerError, SetupError
from scorer_service.fits.fit import (
    Correction,
    Fit,
    Fits,
    Method,
    row_hash,
    state_digest,
)
from scorer_service.judging.answers import Answer
from scorer_service.judging.ordering import canonical, places_in
from scorer_service.judging.questions import Kind, Question, Request
from scorer_service.judging.readouts.base import Floats
from scorer_service.quality import selection
from scorer_service.quality.examples import Example, by_question, option_names
from scorer_service.quality.metrics import Metrics, Outcome, measure
from scorer_service.service.evaluator import Evaluator, Plan

MIN_ROWS = 20
FEW_ROWS_FOR_AN_OPTION = 5
ROWS_AT_ONCE = 16


class QuestionReport(NamedTuple):
    name: str
    method: Method | None
    before: Metrics
    after: Metrics


@dataclass
class FitReport:
    questions: list[QuestionReport] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    best_unfitted: list[Question] = field(default_factory=list)  # Canonical, as fits are keyed.


class _Observed(NamedTuple):
    examples: list[Example]
    rows: selection.Rows
    readout_mass: list[float]
    head_mass: list[float]

    def outcomes(self, log_probs: Floats, method: Method | None = None) -> list[Outcome]:
        masses = self.head_mass if method is Method.HEAD else self.readout_mass
        return [
            Outcome(example, Answer(tuple(np.exp(row).tolist()), mass))
            for example, row, mass in zip(self.examples, log_probs, masses, strict=True)
        ]


class Fitter:
    def __init__(
        self,
        evaluator: Evaluator,
        examples: Sequence[Example],
        for_types: bool = False,
        stored_for_types: Mapping[Kind, Fit] | None = None,
    ) -> None:
        """`for_types` also fits a temperature for each type, which replaces a stored one."""
        self._evaluator = evaluator
        self._heads = "head" in evaluator.readouts
        self._for_types = for_types
        self._stored_for_types = stored_for_types or {}
        self.report = FitReport()
        self._groups = self._usable_groups(examples)
        for group in self._groups:  # Fails now, not after minutes of scoring.
            self._plans(max(group, key=lambda example: len(example.state)), with_head=True)

    @property
    def row_count(self) -> int:
        return sum(map(len, self._groups))

    async def fit(self, wanted_precision: float, advance: Callable[[int], None]) -> Fits:
        by_kind: dict[Kind, list[_Observed]] = defaultdict(list)
        for group in self._groups:
            by_kind[group[0].question.kind].append(await self._observe(group, advance))
        fits: dict[Question, Fit] = {}
        type_fits: dict[Kind, Fit] = {}
        for kind, observed in by_kind.items():
            stored = self._stored_for_types.get(kind)
            fallbacks = [stored.correction if stored else None] * len(observed)
            if self._for_types and (won := self._fit_type(kind, observed, wanted_precision)):
                type_fits[kind], fallbacks = won[0], list(won[1])
            if kind in self._evaluator.temperatures.by_kind:  # A set one beats a fitted one.
                fallbacks = [None] * len(observed)
            for seen, fallback in zip(observed, fallbacks, strict=True):
                if len(seen.examples) < MIN_ROWS:
                    continue
                if fit := self._fit_question(seen, fallback, wanted_precision):
                    fits[canonical(seen.examples[0].question)] = fit
        return Fits(fits, type_fits)

    def _usable_groups(self, examples: Sequence[Example]) -> list[list[Example]]:
        """One row for each state, with the options in one order, for each distinct question."""
        groups, repeats = [], 0
        for group in by_question(e for e in examples if len(e.question.options) > 1):
            # A repeated state would sit in a training fold and a held-out one at once.
            unique = {state_digest(example.state): example for example in group}.values()
            repeats += len(group) - len(unique)
            asked = self._evaluator.readouts[self._evaluator.readout].arrange(group[0].question)
            groups.append(
                [
                    e._replace(question=asked, label=places_in(asked, e.question)[e.label])
                    for e in unique
                ]
            )
        if repeats:
            self.report.notes.append(f"{repeats} rows repeat a text; its last label was used.")
        for name, count in Counter(g[0].name for g in groups if len(g) < MIN_ROWS).items():
            self.report.notes.append(
                f"{name}: too few labels for a fit of its own; each question needs {MIN_ROWS}"
                + (f" ({count} different questions have this id)." if count > 1 else ".")
            )
        of_kind = Counter(group[0].question.kind for group in groups)
        few = [group for group in groups if len(group) < MIN_ROWS]
        pooled = {kind for kind, n in of_kind.items() if n >= selection.MIN_QUESTIONS_FOR_A_TYPE}
        if self._for_types:
            return [g for g in groups if len(g) >= MIN_ROWS or g[0].question.kind in pooled]
        if any(group[0].question.kind in pooled for group in few):
            self.report.notes.append(
                "--type-temperature fits one temperature for all questions of a type, "
                "including those that are not in this file."
            )
        return [group for group in groups if len(group) >= MIN_ROWS]

    def _plans(self, example: Example, with_head: bool) -> list[Plan]:
        asked = example.state, (example.question,)
        readouts = [self._evaluator.readout, *(["head"] if with_head and self._heads else [])]
        try:
            return [self._evaluator.plan(Request(*asked, readout=readout)) for readout in readouts]
        except ScorerError as error:
            raise SetupError(f"line {example.line}: {error}") from None

    async def _observe(self, group: list[Example], advance: Callable[[int], None]) -> _Observed:
        scores: list[Floats] = []
        hidden: list[Floats] = []
        masses: dict[bool, list[float]] = {False: [], True: []}
        for start in range(0, len(group), ROWS_AT_ONCE):
            batch = group[start : start + ROWS_AT_ONCE]
            plans = [plan for e in batch for plan in self._plans(e, len(group) >= MIN_ROWS)]
            ran = await asyncio.gather(*(self._evaluator.run(plan, "fit") for plan in plans))
            for plan, results in zip(plans, ran, strict=True):
                reading = plan.questions[0].reading
                masses[not reading.from_labels].append(reading.label_mass(results))
                (scores if reading.from_labels else hidden).append(reading.values(results))
            advance(len(batch))
        temperature = self._evaluator.temperatures.for_kind(group[0].question.kind)
        labels = np.array([example.label for example in group])
        states = np.array(hidden, float).reshape(len(group), -1)
        rows = selection.Rows(labels, np.array(scores), states, temperature)
        return _Observed(group, rows, masses[False], masses[True])

    def _fit_question(
        self, observed: _Observed, for_type: Correction | None, wanted_precision: float
    ) -> Fit | None:
        """`for_type` is what the question is served with if it gets no fit of its own."""
        examples, rows = observed.examples, observed.rows
        name, question = examples[0].name, examples[0].question
        methods = self._safe_methods(name, question, rows)
        correction = selection.choose(rows, methods)

        before = measure(observed.outcomes(rows.log_probs(None)), wanted_precision)
        if correction is None:
            after = measure(observed.outcomes(rows.log_probs(for_type)), wanted_precision)
            method = for_type.method if for_type else None
            self.report.questions.append(QuestionReport(name, method, before, after))
            self.report.best_unfitted.append(canonical(question))
            return None
        held_out = selection.held_out(rows, correction.method)
        after = measure(observed.outcomes(held_out, correction.method), wanted_precision)
        self.report.questions.append(QuestionReport(name, correction.method, before, after))
        readout = "head" if correction.method is Method.HEAD else self._evaluator.readout
        return Fit(name, correction, _hashes(examples), question, readout)

    def _safe_methods(self, name: str, question: Question, rows: selection.Rows) -> list[Method]:
        counts = dict(
            zip(
                option_names(question),
                np.bincount(rows.labels, minlength=len(question.options)),
                strict=True,
            )
        )
        if absent := [option for option, count in counts.items() if not count]:
            self.report.notes.append(
                f"{name}: no row is labelled {', '.join(absent)}. A bias or a head would learn "
                "never to answer so, and so only a temperature was tried."
            )
            return [Method.TEMPERATURE]
        if rare := [option for option, count in counts.items() if count < FEW_ROWS_FOR_AN_OPTION]:
            self.report.notes.append(
                f"{name}: fewer than {FEW_ROWS_FOR_AN_OPTION} rows are labelled "
                f"{', '.join(rare)}; the fit may seldom answer so."
            )
        return [method for method in selection.LEARNERS if self._heads or method is not Method.HEAD]

    def _fit_type(
        self, kind: Kind, observed: list[_Observed], wanted_precision: float
    ) -> tuple[Fit, list[Correction]] | None:
        """The fit and, for each question, the one that was learned without it."""
        questions = [question.rows for question in observed]
        if (correction := selection.choose_for_type(questions)) is None:
            self.report.notes.append(
                f"No temperature was fitted for all {kind} questions: it must clearly win on "
                f"{selection.MIN_QUESTIONS_FOR_A_TYPE} or more different ones."
            )
            return None
        without_each = selection.held_out_for_type(questions)
        before, after = [], []
        for seen, held_out in zip(observed, without_each, strict=True):
            before += seen.outcomes(seen.rows.log_probs(None))
            after += seen.outcomes(seen.rows.log_probs(held_out))
        measured = measure(before, wanted_precision), measure(after, wanted_precision)
        self.report.questions.append(QuestionReport(f"any {kind}", correction.method, *measured))
        self.report.notes.append(
            f"A temperature of {correction.temperature:.2f} won on held-out {kind} questions. "
            f"It applies to every {kind} question that has no fit of its own."
        )
        hashes = _hashes([example for group in observed for example in group.examples])
        return Fit(kind, correction, hashes, readout=self._evaluator.readout), without_each


def _hashes(examples: Sequence[Example]) -> frozenset[str]:
    return frozenset(row_hash(state_digest(e.state), e.question) for e in examples)
