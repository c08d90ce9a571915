"""From labelled examples to fits, with an honest before and after."""

import datetime
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scorer_service.errors import SetupError
from scorer_service.fits.fit import (
    TUNED,
    Basis,
    Correction,
    Figures,
    Fit,
    Method,
    RowLengths,
    row_hash,
    state_digest,
)
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import JsonText, Kind
from scorer_service.judging.reading import Floats
from scorer_service.quality import learners
from scorer_service.quality.examples import Example, by_question, option_names
from scorer_service.quality.learners import Labels
from scorer_service.quality.metrics import Metrics, measure
from scorer_service.quality.observer import Observer, descriptions
from scorer_service.quality.progress import Progress, within
from scorer_service.quality.rows import SCORES
from scorer_service.quality.search import Search
from scorer_service.quality.selection import CANDIDATES, Candidate
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.quality.training_rows import TrainingRows, training_rows
from scorer_service.quality.type_temperature import (
    MIN_QUESTIONS_FOR_A_TYPE,
    choose_for_type,
    held_out_for_type,
)
from scorer_service.service.evaluator import Evaluator

MIN_ROWS = 20
FEW_ROWS_FOR_AN_OPTION = 5
MULTILINGUAL_ENCODER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Fitted(NamedTuple):
    fit: Fit
    chosen: str  # The method, in words.
    before: Metrics | None = None  # None without labels, and where the model gave any.
    after: Metrics | None = None
    held_out: Sequence[Outcome] = ()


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
        self.notes: list[str] = []
        self._observers = [Observer(evaluator, r, self._readout) for r in self._usable(examples)]
        self.groups = [observer.examples for observer in self._observers]
        for group in self.groups:
            self._require_legible(group)

    async def fit(self, progress: Progress) -> list[Fitted]:
        by_kind, fitted = defaultdict[Kind, list[Observer]](list), []
        for observer in self._observers:
            by_kind[observer.question.kind].append(observer)
        for kind, observers in by_kind.items():
            if self._for_types and (for_type := await self._fit_type(kind, observers, progress)):
                fitted.append(for_type)
            for observer in (one for one in observers if len(one.examples) >= MIN_ROWS):
                fitted.append(await self._fit_question(observer, progress))
        return fitted

    async def fit_leans(self, progress: Progress) -> list[Fitted]:
        """Ignores the labels."""
        fitted = []
        for observer in self._observers:
            rows = await observer.rows([SCORES], progress)
            lean = learners.learn_lean(rows.scores, rows.temperature)
            fitted.append(Fitted(await self._version(observer, lean, (SCORES,), progress), "lean"))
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
        pooled = {kind for kind, n in of_kind.items() if n >= MIN_QUESTIONS_FOR_A_TYPE}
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

    async def _fit_question(self, observer: Observer, progress: Progress) -> Fitted:
        search = Search(observer, self._candidates(observer), progress)
        trial, correction, tuned, unfitted, sample = await search.run()
        self.notes += search.notes
        inputs, before = trial.candidate.inputs, None
        outcomes = _outcomes(observer, trial.log_probs, trial.tested, SCORES in inputs)
        after = measure(outcomes, self._aim)
        if unfitted:
            before = measure(_outcomes(observer, unfitted.log_probs(None), sample), self._aim)
        figures = Figures(
            after.rows,
            after.accuracy,
            after.nll,
            after.calibration_error,
            self._aim.precision,
            after.routing.threshold if after.routing else None,
            tuple(side.threshold for side in after.sides),
            after.wanted_recall,
            after.within,
        )
        temperature = self._evaluator.temperatures.for_kind(observer.question.kind)
        unchanged = Correction(Method.TEMPERATURE, temperature)
        fit = await self._version(observer, correction or unchanged, inputs, progress)
        fit = replace(fit, figures=figures, tuned=tuned)
        chosen = fit.method_in_words if correction else "no change"
        return Fitted(fit, chosen, before, after, outcomes)

    async def _version(
        self, observer: Observer, correction: Correction, inputs: Sequence[str], progress: Progress
    ) -> Fit:
        examples, copies, scope = observer.examples, observer.training.copies, None
        if encoder := observer.encoder:
            # A near copy would make its row look typical, and new texts would all fall short.
            kept = [row for row in copies.distinct if encoder.can_read(examples[row].state)]
            rows = await observer.rows(["encoder"], progress, np.array(kept or copies.distinct))
            assert rows.described
            scope = learners.learn_scope(rows.inputs["encoder"], rows.described.inputs["encoder"])
        return Fit(
            observer.name,
            observer.question.kind,
            observer.question,
            tuple(observer.readout if source == SCORES else source for source in inputs),
            correction,
            self._basis,
            _hashes(examples),
            question_id=observer.name,
            scope=scope,
            created=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            key_order=observer.training.key_order,
            near_copies=copies.known,
            lengths=_lengths(examples),
            model_labelled=sum(bool(example.taught) for example in examples),
        )

    def _candidates(self, observer: Observer) -> list[Candidate]:
        """Those that the labels can support. None may make an option impossible."""
        name, question = observer.name, observer.question
        counts = np.bincount([e.label for e in observer.examples], minlength=len(question.options))
        options = list(zip(option_names(question), counts, descriptions(question), strict=True))
        ruled_out = set() if question.kind is Kind.SCORE else {Method.ORDINAL}
        taught = any(example.taught for example in observer.examples)
        if absent := [option for option, count, _ in options if not count]:
            ruled_out.add(Method.TEMPERATURE_AND_BIAS)
            # The model's probabilities give every option some weight.
            if not taught and not all(count or text for _, count, text in options):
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
        # A student must be faster than its teacher.
        inputs = ({"encoder"} if taught else observer.inputs) | {TUNED}
        return [
            candidate
            for candidate in CANDIDATES
            if candidate.method not in ruled_out and inputs >= set(candidate.inputs)
        ]

    async def _fit_type(
        self, kind: Kind, observers: list[Observer], progress: Progress
    ) -> Fitted | None:
        with progress(sum(len(observer.examples) for observer in observers)) as advance:
            one_bar = within(advance)
            questions = [await observer.rows([SCORES], one_bar) for observer in observers]
        if (correction := choose_for_type(questions)) is None:
            self.notes.append(
                f"No temperature was fitted for all {kind} questions: it must clearly win on "
                f"{MIN_QUESTIONS_FOR_A_TYPE} or more different ones."
            )
            return None
        before, after = [], []
        for observer, rows, held_out in zip(
            observers, questions, held_out_for_type(questions), strict=True
        ):
            everyone = np.arange(len(rows.labels))
            before += _outcomes(observer, rows.log_probs(None), everyone)
            after += _outcomes(observer, rows.log_probs(held_out), everyone)
        self.notes.append(
            f"A temperature of {correction.temperature:.2f} won on held-out {kind} questions. "
            f"It applies to every {kind} question that has no fit of its own."
        )
        hashes = _hashes([example for observer in observers for example in observer.examples])
        blends = self._readout in ("names", "shortlist")
        basis = self._basis if blends else replace(self._basis, encoder=None, encoder_digest=None)
        fit = Fit(kind, kind, None, (self._readout,), correction, basis, hashes)
        measured = (measure(outcomes, self._aim) for outcomes in (before, after))
        return Fitted(fit, fit.method_in_words, next(measured), next(measured))


def _outcomes(
    observer: Observer, log_probs: Floats, index: Labels, reads_labels: bool = True
) -> list[Outcome]:
    """For the rows in `index`, but only one from each set of near copies."""
    groups, outcomes = observer.training.copies.groups, {}
    for row, found in sorted(zip(index.tolist(), np.exp(log_probs).tolist(), strict=True)):
        answer = Answer(tuple(found), observer.label_masses[row] if reads_labels else 1)
        outcomes[groups[row]] = Outcome(observer.examples[row], answer)
    return list(outcomes.values())


def _lengths(examples: Sequence[Example]) -> RowLengths:
    median, long = np.quantile([len(example.state) for example in examples], [0.5, 0.95])
    as_json = sum(isinstance(example.state, JsonText) for example in examples)
    return RowLengths(int(median) or 1, int(long) or 1, plain=2 * as_json < len(examples))


def _hashes(examples: Sequence[Example]) -> frozenset[str]:
    return frozenset(row_hash(state_digest(e.state), e.question) for e in examples)
