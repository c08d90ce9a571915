"""Whether the server takes work: not with a broken engine, and not while it shuts down."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Iterator

from scorer_service.errors import Reason, ScorerError

logger = logging.getLogger(__name__)

PROBE_TIMEOUT_S = 60
PROBE_EVERY_S = 1


class Readiness:
    def __init__(
        self,
        probe: Callable[[], Awaitable[None]],
        announce: Callable[[bool], Awaitable[None]],
        on_failed_probe: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._probe = probe
        self._announce = announce
        self._on_failed_probe = on_failed_probe
        self._broken = self._draining = False
        self._checking: asyncio.Task[None] | None = None
        self._idle = asyncio.Event()
        self._idle.set()
        self.running = 0

    @property
    def serving(self) -> bool:
        return not (self._broken or self._draining)

    def require_serving(self) -> None:
        if not self.serving:
            problem = "the server is shutting down" if self._draining else "the model is failing"
            raise ScorerError(Reason.UNAVAILABLE, problem, retry_after_s=1)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.require_serving()
        self.running += 1
        self._idle.clear()
        try:
            yield
        finally:
            self.running -= 1
            if not self.running:
                self._idle.set()

    def doubt_engine(self) -> None:
        """One failure may be its request's own, so a known good prompt decides."""
        if not self._draining and (not self._checking or self._checking.done()):
            self._checking = asyncio.create_task(self._check())

    async def drain(self) -> None:
        """Refuse new work, and wait for the rest, which its deadline bounds."""
        self._draining = True
        if self._checking:
            self._checking.cancel()
        await self._announce(False)
        await self._idle.wait()

    async def _check(self) -> None:
        while True:
            try:
                await asyncio.wait_for(self._probe(), PROBE_TIMEOUT_S)
                broken = False
            except Exception:
                broken = True
            if broken != self._broken:
                self._broken = broken
                logger.warning("the engine is broken" if broken else "the engine works again")
                await self._announce(self.serving)
            if not broken:
                return
            if self._on_failed_probe:
                await self._on_failed_probe()
            await asyncio.sleep(PROBE_EVERY_S)
