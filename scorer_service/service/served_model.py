"""The loaded model as the server presents it."""

import contextlib
import datetime
import functools
import hashlib
import json
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from scorer_service.engine.contract import Trace
from scorer_service.errors import ScorerError, SetupError
from scorer_service.fits.files import load_fits
from scorer_service.fits.fit import Basis, Fits
from scorer_service.judging.budget import TokenLimits
from scorer_service.judging.questions import Kind, Option, Question, Request
from scorer_service.service.evaluator import Evaluator, Temperatures
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)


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
    loaded_on: datetime.date = field(default_factory=datetime.date.today)

    @functools.cached_property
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
            yield

    async def probe(self) -> None:
        """A real forward pass. Raises ScorerError if it fails."""
        question = Question(Kind.CHOICE, "Is it on?", (Option("on", ""), Option("off", "")))
        plan = self.evaluator.plan(Request("The lamp is on.", (question,), readout="plain"))
        await self.evaluator.run(plan, "probe", Trace("probe"))


def load_model(settings: Settings) -> ServedModel:
    from scorer_service.models.loading import load  # It imports torch, which takes seconds.

    loaded = load(settings)
    source = loaded.source
    fits = load_fits(settings.fits, loaded.basis) if settings.fits else Fits()
    for fit in fits:
        if fit.readout not in loaded.readouts:
            raise SetupError(
                f"the fit for {fit.name!r} is a head, which needs hidden states that this engine "
                "does not return. Use a local engine, or fit into a new folder with this one"
            )
    limits = TokenLimits(loaded.readouts.traits.context_tokens, settings.max_request_tokens)
    aliases = dict.fromkeys([source.name, *settings.model_aliases])
    return ServedModel(
        source.model_id,
        tuple(alias for alias in aliases if alias != source.model_id),
        f"{source.model_id} on {loaded.description}",
        Evaluator(
            loaded.readouts, loaded.engine, limits, settings.readout, _temperatures(settings), fits
        ),
        loaded.basis,
        loaded.engine_digest,
        loaded.queue_tokens,
    )


def _temperatures(settings: Settings) -> Temperatures:
    by_kind = {
        Kind.CHOICE: settings.choice_temperature,
        Kind.YES_NO: settings.noul_temperature,
        Kind.SCORE: settings.score_temperature,
    }
    return Temperatures(settings.temperature, {k: v for k, v in by_kind.items() if v is not None})
