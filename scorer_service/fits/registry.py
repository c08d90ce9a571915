"""Keeps a server's fits in step with their folder."""

import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Fit
from scorer_service.fits.folder import INDEX_FILE, Folder
from scorer_service.fits.lookup import Fits
from scorer_service.judging.questions import Question

logger = logging.getLogger(__name__)


class Registry:
    def __init__(
        self,
        path: Path,
        why_unsuitable: Callable[[Fit], str | None],
        answerable: Callable[[Fit], bool] = lambda _: True,
        fitting: bool = False,
    ) -> None:
        """Refuses a live fit that is unsuitable: there is no earlier one to keep.

        For `fitting`, which can replace such a fit and make the folder, both are accepted.
        A fit is not `answerable` for want of a language model. It never replaces one that is.
        """
        self._path, self._why_unsuitable, self._answerable = path, why_unsuitable, answerable
        self._loaded: dict[tuple[str, str, int], Fit] = {}
        self._index: bytes | None = None  # As it was when all of it was read.
        self._lock = threading.Lock()
        self.fits = Fits()
        self.unserved: dict[Fit, str] = {}  # Live, unsuitable and with none to stand in; and why.
        self._logged = self._update(Folder(path, missing_ok=fitting), first=True)[0]
        if self.unserved and not fitting:
            raise SetupError(refit_advice(path, self.unserved))

    def refresh(self) -> None:
        """It reads files, so call it off the event loop. What it cannot use is logged once."""
        with self._lock:
            try:
                if (index := (self._path / INDEX_FILE).read_bytes()) == self._index:
                    return
                refused, unread = self._update(Folder(self._path))
                # A copy of the folder can bring the index before the files that it names.
                self._index, problems = None if unread else index, refused | unread
            except (OSError, SetupError) as error:
                matters = any(self.fits) or isinstance(error, SetupError)
                problems = {str(error)} if matters else set()
            for problem in problems - self._logged:
                logger.error("keeping the fits that are served: %s", problem)
            self._logged = problems

    def refuse_unserved(self, questions: Iterable[Question | str]) -> None:
        """A question whose fit was made for another model must not pass for an unfitted one."""
        reasons = self.unserved
        unserved = Fits(reasons)
        for question in questions:
            fit = unserved.answering(question)
            if not fit and isinstance(question, Question) and not self.fits.matching(question):
                fit = unserved.by_kind.get(question.kind)
            if fit:
                raise SetupError(refit_advice(self._path, {fit: reasons[fit]}))

    def _update(self, folder: Folder, first: bool = False) -> tuple[set[str], set[str]]:
        """Return why live fits were refused, and why files could not be read."""
        old, loaded = self.fits, dict[tuple[str, str, int], Fit]()
        refused, unread = dict[Fit, str](), set[str]()

        def load(file: str, name: str, version: int = 1, live: bool = True) -> Fit | None:
            try:
                fit = self._loaded.get((file, name, version)) or folder.load(file, name, version)
                if live and fit.tuned and fit not in old:
                    fit.tuned.read()  # Refuses a damaged or half-copied file.
            except SetupError as error:
                if first and live:
                    raise
                unread.add(str(error))
                return None
            loaded[file, name, version] = fit
            if (reason := self._why_unsuitable(fit)) and live:
                refused[fit] = reason
            return None if reason else fit

        live, others = list[Fit | None](), list[Fit | None]()
        for name, classifier in folder.classifiers.items():
            files = classifier.files.items()
            versions = {n: load(file, name, n, live=n == classifier.live) for n, file in files}
            others += versions.values()
            if not classifier.live:
                continue
            new, kept = versions[classifier.live], old.live.get(name)
            if kept and classifier.was_deleted(kept.version):
                kept = None
            if new and kept and self._answerable(kept) and not self._answerable(new):
                refused[new], new = "needs a language model, and none is loaded", None
            live.append(new or kept)
        live += [load(file, kind) or old.by_kind.get(kind) for kind, file in folder.types.items()]
        self.fits, self._loaded = Fits(filter(None, live), filter(None, others)), loaded
        self.unserved = {
            fit: reason
            for fit, reason in refused.items()
            if fit.name not in (self.fits.live if fit.question else self.fits.by_kind)
        }
        for fit in self.fits:
            if fit not in old and self._answerable(fit):
                logger.info("serving the fit %r", str(fit))
        return {f"the fit {fit} {reason}" for fit, reason in refused.items()}, unread


def refit_advice(path: Path | None, reasons: Mapping[Fit, str]) -> str:
    """What to do about live fits that cannot run."""
    found = "; ".join(f"{fit.title} {reason}" for fit, reason in reasons.items())
    advice = (
        f"in {path}, {found}. Go back to the earlier settings, or fit each again into the same "
        f"folder with the new ones (`scorer fit ... --out {path}`, or Scorer.fit). "
        "`scorer fits delete NAME` removes one that you no longer need"
    )
    if kinds := [fit.kind for fit in reasons if not fit.question]:
        advice += f"; a type's temperature has the name of its type, such as {kinds[0]}"
    return advice
