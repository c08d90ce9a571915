"""The loaded model as the server presents it."""

import asyncio
import contextlib
import datetime
import hashlib
import json
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial

from scorer_service.engine.contract import Trace
from scorer_service.errors import ScorerError, SetupError
from scorer_service.fits.fit import Basis, Fit
from scorer_service.fits.folder import Folder
from scorer_service.fits.lookup import Fits
from scorer_service.fits.registry import Registry
from scorer_service.judging.budget import TokenLimits
from scorer_service.judging.questions import Kind
from scorer_service.service.evaluator import Evaluator, Temperatures
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)

FITS_CHECKED_EVERY_S = 0.5


@dataclass(frozen=True)
class ServedModel:
    id: str
    aliases: tuple[str, ...]
    description: str
    evaluator: Evaluator
    basis: Basis
    # Of all that decides the engine's results: the weights, any adapter and the precision.
    engine_digest: str
    queue_tokens: int  # How much work may wait, unless a setting says.
    registry: Registry | None = None
    live_before_loading: frozenset[tuple[str, Basis]] = frozenset()  # NAME@VERSION and basis.
    loaded_on: datetime.date = field(default_factory=datetime.date.today)

    @property
    def fingerprint(self) -> str:
        """Equal for two servers only if they give the same answers."""
        identity = [self.engine_digest, self.evaluator.identity()]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Warm on entry; the engine stops on exit."""
        async with contextlib.aclosing(self.evaluator):
            try:
                await self.probe()
            except ScorerError as error:
                raise SetupError(f"{self.id} failed its first forward pass: {error}") from error
            logger.info("ready: %s", self.description)
            following = asyncio.create_task(self._follow_fits())
            try:
                yield
            finally:
                following.cancel()

    async def _follow_fits(self) -> None:
        while self.registry:
            await self.refresh_fits()
            await asyncio.sleep(FITS_CHECKED_EVERY_S)

    async def refresh_fits(self) -> None:
        if self.registry:
            await asyncio.to_thread(self.registry.refresh)
            self.evaluator.fits = self.registry.fits

    def why_unsuitable(self, fit: Fit) -> str | None:
        return fit.why_unsuitable(self.basis, self.evaluator.readouts)

    async def probe(self) -> None:
        """A real forward pass. Raises ScorerError if it fails."""
        await self.evaluator.run(self.evaluator.readouts.probe(), "probe", Trace("probe"))

    def rest(self) -> None:
        """Another model in this process takes over the work."""
        from scorer_service.models.loading import dismiss_threads

        dismiss_threads(self.evaluator.engine)


def load_model(
    settings: Settings, language_model: bool = True, fitting: bool = False
) -> ServedModel:
    """Without the `language_model`, it answers only classifiers that read the encoder alone.

    For `fitting`, the folder of fits may be missing, or hold live fits of another model.
    """
    if language_model and not settings.has_language_model and not settings.fits:
        raise SetupError(
            "with SCORER_MODEL=none only classifiers can answer; set SCORER_FITS to their folder"
        )
    stored = Folder(settings.fits, missing_ok=fitting).live_fits() if settings.fits else []
    from scorer_service.models import loading  # It imports torch, which takes seconds.

    if language_model and settings.has_language_model:
        loaded = loading.load(settings, stored, fitting)
    else:
        loaded = loading.load_encoder_alone(settings)
    if not settings.has_language_model:
        for fit in (fit for fit in stored if fit.reads_language_model):
            logger.warning("the fit %r is not served, as it needs a language model", str(fit))
    source, basis, readouts = loaded.source, loaded.basis, loaded.readouts
    check = partial(Fit.why_unsuitable, basis=basis, readouts=readouts)
    answerable = partial(Fit.answerable, readouts=readouts)
    registry = Registry(settings.fits, check, answerable, fitting) if settings.fits else None
    fits = registry.fits if registry else Fits()
    limits = TokenLimits(loaded.readouts.traits.context_tokens, settings.max_request_tokens)
    readout = "template" if "template" in readouts else settings.readout
    aliases = dict.fromkeys([source.name, *settings.model_aliases])
    return ServedModel(
        source.model_id,
        tuple(alias for alias in aliases if alias != source.model_id),
        f"{source.model_id} on {loaded.description}",
        Evaluator(loaded.readouts, loaded.engine, limits, readout, _temperatures(settings), fits),
        loaded.basis,
        loaded.engine_digest,
        loaded.queue_tokens,
        registry,
        frozenset((str(fit), fit.basis) for fit in stored),
    )


def _temperatures(settings: Settings) -> Temperatures:
    by_kind = {
        Kind.CHOICE: settings.choice_temperature,
        Kind.YES_NO: settings.noul_temperature,
        Kind.SCORE: settings.score_temperature,
    }
    return Temperatures(settings.temperature, {k: v for k, v in by_kind.items() if v is not None})
