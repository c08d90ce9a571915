"""Shares the interpreter between callers.

A thread alone does not: it holds the interpreter's lock while it parses, and the event loop and the
engine need that lock hundreds of times for one answer.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from scorer_service.intake.collector import without_collecting

T = TypeVar("T")

# A job that ends sooner holds nobody up. For each second past it, its key rests for REST seconds.
FREE_S = 0.01
REST = 3


class Turns:
    """Runs jobs one at a time. Keys take turns, and each rests after a job that was costly."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "parser")
        self._lines = defaultdict[Hashable, asyncio.Lock](asyncio.Lock)

    async def run(self, key: Hashable, job: Callable[[], T]) -> T:
        loop, line, rest_s = asyncio.get_running_loop(), self._lines[key], 0.0

        def timed() -> T:
            nonlocal rest_s
            started = time.thread_time()
            try:
                return without_collecting(job)
            finally:
                rest_s = REST * max(time.thread_time() - started - FREE_S, 0)

        def end_turn(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(loop.call_later, rest_s, line.release)

        await line.acquire()
        running = self._thread.submit(timed)
        running.add_done_callback(end_turn)  # A caller who leaves does not end the job.
        return await asyncio.wrap_future(running)
