"""Learns from examples, and adds the result to a folder as new versions of classifiers."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

from scorer_service.api.rows.training import Training
from scorer_service.api.workflows.fit_results import FitResult, FitResults
from scorer_service.api.workflows.teach import Teacher
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Fit
from scorer_service.fits.folder import Folder, free_name, pinned
from scorer_service.fits.lookup import Fits
from scorer_service.fits.registry import refit_advice
from scorer_service.judging.ordering import canonical
from scorer_service.quality import promotion, report
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import MIN_ROWS, Fitted, Fitter
from scorer_service.quality.progress import Progress
from scorer_service.quality.result_cache import caching
from scorer_service.quality.thresholds import Aim
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.served_model import ServedModel
from scorer_service.settings import Settings


@dataclass(frozen=True)
class FitOptions:
    name: str | None = None
    aim: Aim = field(default_factory=Aim)
    live: bool = True
    equally_common: bool = False  # The examples' labels mean nothing.
    type_temperature: bool = False
    teach: int | None = None  # How many texts the model labels for each question.

    def check(self, settings: Settings) -> None:
        """Refuses what it can before the rows are read."""
        if not settings.has_language_model:
            raise SetupError("fit needs a language model; set SCORER_MODEL or --model to one")
        if self.name is not None and (not self.name.strip() or pinned(self.name)):
            raise SetupError("--name cannot be blank, or end in @ and a number")
        if self.type_temperature and not self.live:
            raise SetupError(
                "--type-temperature has no versions, so --not-live cannot hold it back"
            )
        if self.equally_common and (self.aim.recall is not None or self.aim.within):
            raise SetupError("--recall and --within need labels, and --equally-common has none")
        if self.teach is None:
            return
        if not isinstance(self.teach, Integral) or self.teach < MIN_ROWS:
            raise SetupError(f"--teach takes a number of rows, {MIN_ROWS} or more")
        if self.equally_common or self.type_temperature:
            raise SetupError("--teach cannot go with --equally-common or --type-temperature")
        if settings.encoder.lower() == "none":
            raise SetupError("--teach trains on the encoder, so SCORER_ENCODER cannot be none")


class _Judged(NamedTuple):
    fitted: Fitted
    why_not_live: str | None


async def fit_examples(
    served: ServedModel,
    path: Path,
    training: Training,
    options: FitOptions,
    progress: Progress,
) -> FitResults:
    """`served` is running, and answers with the result on return."""
    await asyncio.to_thread(path.mkdir, parents=True, exist_ok=True)
    with caching(served, path) as evaluator:

        def prepare(taught: Sequence[Example]) -> tuple[Fitter, list[list[Example]]]:
            """It refuses rows and names that cannot work, and runs no model."""
            examples = [*training.examples, *taught]
            fitter = Fitter(
                evaluator, served.basis, examples, options.aim, options.type_temperature
            )
            groups = [group for group in fitter.groups if len(group) >= MIN_ROWS]
            promotion.names_for([group[0] for group in groups], Folder(path), options.name)
            return fitter, groups

        teacher = Teacher(evaluator)
        drafts = await teacher.drafts(training.to_teach)
        fitter, groups = await asyncio.to_thread(prepare, drafts)
        usable = {canonical(group[0].question) for group in groups}
        if drafts := [draft for draft in drafts if canonical(draft.question) in usable]:
            fitter, groups = await asyncio.to_thread(prepare, await teacher.label(drafts, progress))
        found = await (fitter.fit_leans if options.equally_common else fitter.fit)(progress)
        notes = [*training.notes, *teacher.notes, *fitter.notes]
        if not found:
            unchanged = f"nothing was fitted, and the fits in {path} are unchanged."
            raise SetupError(" ".join([unchanged, *notes]))
        saved = None
        while not saved:  # Another fit may change the folder meanwhile. Then all is judged again.
            seen = Folder(path)
            judged = await _judge(served, evaluator, found, groups, seen, options)
            saved = await asyncio.to_thread(_save, seen, judged)
    await served.refresh_fits()
    return _results(served, path, found, *saved, notes)


async def _judge(
    served: ServedModel,
    evaluator: Evaluator,
    found: Sequence[Fitted],
    groups: Sequence[Sequence[Example]],
    folder: Folder,
    options: FitOptions,
) -> list[_Judged]:
    names = promotion.names_for([group[0] for group in groups], folder, options.name)
    labels = {group[0].question: sorted({example.label for example in group}) for group in groups}
    stored, judged = Fits(folder.live_fits()), []
    clash = _why_clashing(served, stored)
    for new in found:
        if not (question := new.fit.question):
            if clash:
                raise SetupError(f"nothing was saved, because {clash}")
            judged.append(_Judged(new, None))
            continue
        name, id_ = names[question], new.fit.question_id
        if (parts := pinned(id_)) and parts[0] == name:
            id_ = name
        labelled = tuple(labels[question]) if new.after else ()
        new = new._replace(fit=replace(new.fit, name=name, question_id=id_, labelled=labelled))
        live = stored.live.get(name)
        reason = clash or promotion.why_too_few_labels(new.fit, live)
        if not reason and live and not served.why_unsuitable(live):
            reason = await promotion.why_worse(evaluator, new, live)
        judged.append(_Judged(new, reason or (None if options.live else "you asked for that")))
    return judged


def _why_clashing(served: ServedModel, stored: Fits) -> str | None:
    """Of two fits at once with different models, only the first goes live."""
    for live in stored:
        is_new = (str(live), live.basis) not in served.live_before_loading
        if is_new and (reason := served.why_unsuitable(live)):
            return f"{live.title} went live meanwhile, and {reason}"
    return None


def _save(seen: Folder, judged: Sequence[_Judged]) -> tuple[list[_Judged], Fits] | None:
    """Return them with their versions, and the live fits. None if the folder is not as `seen`."""
    with Folder.editing(seen.path) as folder:
        if not folder.same_as(seen):
            return None
        saved = [
            _Judged(new._replace(fit=folder.add(new.fit, live=not reason)), reason)
            for new, reason in judged
        ]
        return saved, Fits(folder.live_fits())


def _results(
    served: ServedModel,
    path: Path,
    found: Sequence[Fitted],
    saved: Sequence[_Judged],
    live: Fits,
    notes: Sequence[str],
) -> FitResults:
    results = FitResults()
    results.notes = list(notes)
    for as_found, (new, reason) in zip(found, saved, strict=True):
        fit = new.fit
        key = as_found.fit.question_id if fit.question else f"any {fit.kind}"
        version, own = fit.version if fit.question else None, _notes_on(fit, reason, live)
        if fit.model_labelled:
            own = [report.origin(fit), report.ON_AGREEMENT, *own]
        results[free_name(key, results)] = FitResult(
            fit.name if version else key,
            version,
            reason,
            new.chosen,
            new.before,
            new.after,
            own,
            fit.people_labelled,
            fit.model_labelled,
        )
    unsuitable = {fit: reason for fit in live if (reason := served.why_unsuitable(fit))}
    replaced = {new.fit.kind for new, _ in saved if not new.fit.question}
    results.notes += [
        f"{path} keeps its earlier temperature for every {kind} question with no fit of its own."
        for kind, fit in live.by_kind.items()
        if kind not in replaced and fit not in unsuitable
    ]
    if unsuitable:
        results.notes.append(f"Not yet fitted for this model: {refit_advice(path, unsuitable)}.")
    return results


def _notes_on(fit: Fit, why_not_live: str | None, live: Fits) -> list[str]:
    if not fit.question:
        return []
    if why_not_live:
        return [
            f"{fit} is saved but not live, because {why_not_live}. "
            f"To make it live: scorer fits use {fit}"
        ]
    if (other := live.matching(fit.question)) and other.name != fit.name:
        return [f"{fit} is live. Ask it by name: {other} answers those who send its question."]
    return [f"{fit} is live."]
