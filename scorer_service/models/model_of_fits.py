"""What a folder's live fits say about the model to load, before its weights are read."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis, Fit
from scorer_service.fits.registry import refit_advice
from scorer_service.models import checkpoint
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)


def model_of(live: Sequence[Fit], settings: Settings, fitting: bool) -> str | None:
    """So that a new default model strands no folder. `fitting` goes on with the newest."""
    tied = sorted((fit for fit in live if fit.reads_language_model), key=lambda fit: fit.created)
    if settings.model or settings.adapter or not tied:
        return None
    newest = tied[-1].basis.model
    if not fitting and (older := [fit.title for fit in tied if fit.basis.model != newest]):
        names = " and ".join(sorted({fit.basis.model for fit in tied}))
        raise SetupError(
            f"the live fits in {settings.fits} were made with {names}, and a server has one "
            f"model. Fit {', '.join(older)} again with --model {newest}, or make versions of one "
            "model live with `scorer fits use`"
        )
    if "/" not in newest and not Path(newest).is_dir():
        raise SetupError(
            f"the fits in {settings.fits} were made with the weights in a folder named "
            f"{newest}. Set SCORER_MODEL to its path"
        )
    return newest


def bases_that_may_run(
    live: Sequence[Fit], coming: Basis, settings: Settings, fitting: bool
) -> list[Basis]:
    """Of the fits that read the language model. Any that cannot run stop all but `fitting`."""
    reasons = {
        fit: f"was made with {mismatch}"
        for fit in live
        if (mismatch := _known_mismatch(fit, coming, settings))
    }
    if reasons and not fitting:
        raise SetupError(refit_advice(settings.fits, reasons))
    for fit, reason in reasons.items():
        logger.warning("%r %s, so it needs fitting again", fit.title, reason)
    others = [fit for fit in live if fit not in reasons]
    bases = [fit.basis for fit in others if fit.reads_language_model]
    renamed = {(basis.model, coming.model) for basis in bases}
    renamed |= {(fit.basis.encoder, settings.encoder) for fit in others if fit.basis.encoder}
    for old, new in sorted(pair for pair in renamed if pair[0] != pair[1]):
        logger.warning(
            "fits in %s were made with %s. Unless %s has the same weights, they need fitting again",
            *(settings.fits, old, new),
        )
    return bases


def _known_mismatch(fit: Fit, coming: Basis, settings: Settings) -> str | None:
    """Another name proves nothing, as a copy has the same weights. Another size does."""
    made, has_encoder = fit.basis, settings.encoder.lower() != "none"
    if not fit.reads_language_model:
        coming = made
    elif made.model == coming.model or _parameters(made) in (None, coming.parameters):
        coming = replace(coming, model=made.model, precision=settings.dtype)
    return made.mismatch(
        replace(coming, encoder_digest=made.encoder_digest if has_encoder else None)
    )


def _parameters(basis: Basis) -> int | None:
    """An older version did not record them, but its model may still be in the cache."""
    if basis.parameters:
        return basis.parameters
    with contextlib.suppress(SetupError, ValueError):  # A folder's name may be no valid id.
        if isinstance(config := try_to_load_from_cache(basis.model, "config.json"), str):
            return checkpoint.count_parameters(
                checkpoint.load_config(str(Path(config).parent), None)
            )
    return None
