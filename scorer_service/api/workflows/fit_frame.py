"""`Scorer.fit`: from a labelled frame to work for the session that has the model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from scorer_service.api.progress import progress_bar
from scorer_service.api.rows.frames import with_keywords
from scorer_service.api.rows.labelled import labelled_in_frame
from scorer_service.api.session import Work
from scorer_service.api.workflows.fit import FitOptions, fit_examples
from scorer_service.api.workflows.fit_results import FitResults
from scorer_service.errors import SetupError
from scorer_service.service.served_model import ServedModel
from scorer_service.settings import Settings


def fitting_work(
    settings: Settings,
    frame: Any,
    questions: Mapping[str, Any],
    column: str | None,
    first_level: int | None,
    corrected: bool,
    options: FitOptions,
    progress: bool,
) -> Work[FitResults]:
    """It reads and checks the frame now, before a language model has to load."""
    if settings.target:
        raise SetupError(
            f"fit needs the model in this process, and this scorer asks {settings.target}. Use "
            "Scorer(model=..., fits=...) with the server's model and its folder of fits"
        )
    if not (folder := settings.fits):
        raise SetupError('fit needs a folder to write to, as in Scorer(fits="fits")')
    rows, notes = labelled_in_frame(frame, questions, column, first_level, corrected)
    examples = [example for row in rows for example in row.examples]
    with _naming_keywords():
        options.check(settings, examples)

    async def work(served: ServedModel) -> FitResults:
        with _naming_keywords():
            bar = progress_bar(progress)
            return await fit_examples(served, folder, examples, options, bar, notes)

    return work


@contextlib.contextmanager
def _naming_keywords() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(with_keywords(str(error))) from None
