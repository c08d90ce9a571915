"""Keeps a server's fits in step with their folder."""

import logging
from collections.abc import Callable
from pathlib import Path

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Fit
from scorer_service.fits.folder import INDEX_FILE, Folder
from scorer_service.fits.lookup import Fits

logger = logging.getLogger(__name__)


class Registry:
    def __init__(
        self,
        path: Path,
        why_unsuitable: Callable[[Fit], str | None],
        answerable: Callable[[Fit], bool] = lambda _: True,
    ) -> None:
        """Refuses a live fit that is unsuitable: there is no earlier one to keep.

        A fit is not `answerable` for want of a language model. It never replaces one that is.
        """
        self._path, self._why_unsuitable, self._answerable = path, why_unsuitable, answerable
        self._loaded: dict[tuple[str, str, int], Fit] = {}
        self._problems: set[str] = set()
        self._index: bytes | None = None  # As it was when all of it was served.
        self.fits = Fits()
        self._update(strict=True)

    def refresh(self) -> None:
        """It reads files, so call it off the event loop. What it cannot use is logged once."""
        try:
            if (index := (self._path / INDEX_FILE).read_bytes()) == self._index:
                return
            problems = self._update(strict=False)
            # A copy of the folder can bring the index before the files that it names.
            self._index = None if problems else index
        except (OSError, SetupError) as error:
            problems = {str(error)} if any(self.fits) or isinstance(error, SetupError) else set()
        for problem in problems - self._problems:
            logger.error("keeping the fits that are served: %s", problem)
        self._problems = problems

    def _update(self, strict: bool) -> set[str]:
        folder, problems, old = Folder(self._path), set[str](), self.fits

        def load(file: str, name: str, version: int = 1, live: bool = True) -> Fit | None:
            try:
                fit = self._loaded.get((file, name, version)) or folder.load(file, name, version)
                self._loaded[file, name, version] = fit
                if reason := self._why_unsuitable(fit):
                    raise SetupError(f"the fit {fit} in {self._path} {reason}")
            except SetupError as error:
                if strict and live:
                    raise
                problems.add(str(error))
                return None
            return fit

        live, others = [], []
        for name, classifier in folder.classifiers.items():
            files = enumerate(classifier.versions, 1)
            versions = [load(file, name, n, live=n == classifier.live) for n, file in files]
            new, kept = versions[classifier.live - 1], old.live.get(name)
            if new and kept and self._answerable(kept) and not self._answerable(new):
                problems.add(f"the fit {new} needs a language model, and none is loaded")
                new = None
            live.append(new or kept)
            others += versions
        live += [load(file, kind) or old.by_kind.get(kind) for kind, file in folder.types.items()]
        self.fits = Fits(filter(None, live), filter(None, others))
        for fit in self.fits:
            if fit not in old and self._answerable(fit):
                logger.info("serving the fit %r", str(fit))
        return problems
