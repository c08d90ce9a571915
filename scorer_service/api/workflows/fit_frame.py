"""`Scorer.fit`: from a frame to work for the session that has the model."""

from collections.abc import Mapping
from typing import Any

from scorer_service.api.progress import progress_bar
from scorer_service.api.rows.frames import naming_keywords, with_keywords
from scorer_service.api.rows.labelled import frame_source
from scorer_service.api.rows.training import read_training
from scorer_service.api.session import Work
from scorer_service.api.workflows.fit import FitOptions, fit_examples
from scorer_service.api.workflows.fit_results import FitResults
from scorer_service.errors import SetupError
from scorer_service.quality.thresholds import Aim
from scorer_service.service.served_model import ServedModel
from scorer_service.settings import Settings


def fit(
    settings: Settings,
    frame: Any,
    questions: Mapping[str, Any],
    column: str | None,
    *,
    name: str | None = None,
    teach: int | None = None,
    precision: float = 0.9,
    recall: float | None = None,
    within: int = 0,
    live: bool = True,
    corrected: bool = False,
    first_level: int | None = None,
    progress: bool = True,
) -> Work[FitResults]:
    """It reads and checks the frame now, before a language model has to load."""
    options = FitOptions(name, Aim(precision, recall, within), live, teach=teach)
    if settings.target:
        raise SetupError(
            f"fit needs the model in this process, and this scorer asks {settings.target}. Use "
            "Scorer(model=..., fits=...) with the server's model and its folder of fits"
        )
    if not (folder := settings.fits):
        raise SetupError('fit needs a folder to write to, as in Scorer(fits="fits")')
    with naming_keywords():
        options.check(settings)
        source = frame_source(frame, questions, column, corrected, teaching=bool(teach))
        training = read_training([source], first_level, teach)
        options.aim.require_use([*training.examples, *training.to_teach])
    training = training._replace(notes=list(map(with_keywords, training.notes)))

    async def work(served: ServedModel) -> FitResults:
        with naming_keywords():
            return await fit_examples(served, folder, training, options, progress_bar(progress))

    return work
