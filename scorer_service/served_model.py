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
from scorer_service.judging.evaluator import Evaluator
from scorer_service.judging.fits import Basis
from scorer_service.judging.questions import Kind, Option, Question, Request
from scorer_service.judging.readouts import Readout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    id: str
    aliases: tuple[str, ...]
    description: str
    evaluator: Evaluator
    basis: Basis
    # Of all that decides the engine's readings: the weights, any adapter and the precision.
    engine_digest: str
    queue_tokens: int  # How much work may wait, unless a setting says.
    loaded_on: datetime.date = field(default_factory=datetime.date.today)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two servers only if they give the same answers."""
        identity = [self.engine_digest, self.evaluator.digest()]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:32]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Warm on entry; the engine stops on exit."""
        async with contextlib.aclosing(self.evaluator.engine):
            try:
                await self.probe()
            except ScorerError as error:
                raise SetupError(f"{self.id} failed its first forward pass: {error}") from error
            logger.info("ready: %s", self.description)
            yield

    async def probe(self) -> None:
        """A real forward pass. Raises ScorerError if it fails."""
        question = Question(Kind.CHOICE, "Is it on?", (Option("on", ""), Option("off", "")))
        plan = self.evaluator.plan(Request("The lamp is on.", (question,)), Readout.PLAIN)
        await self.evaluator.read(plan, "probe", Trace("probe"))
