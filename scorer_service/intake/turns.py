"""Shares the interpreter between callers.

A thread alone does not: it holds the interpreter's lock while it parses, and the event loop and the
engine need that lock hundreds of times for one answer.
"""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from scorer_service.intake.collector import without_collecting

T = TypeVar("T")
Steps = Generator[None, None, T]

# A job that ends sooner holds nobody up. For each second past it, its key rests for REST seconds.
FREE_S = 0.01
REST = 3
SLICE_S = 0.1  # After this, a job lets others pass at the end of its step.


class Turns:
    """Runs jobs one at a time. Keys take turns, and each rests after a job that was costly."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "parser")
        self._lines = defaultdict[Hashable, asyncio.Lock](asyncio.Lock)

    async def run(self, key: Hashable, job: Callable[[], T]) -> T:
        def one_step() -> Steps[T]:
            yield from ()
            return job()

        return await self.run_in_steps(key, one_step())

    async def run_in_steps(self, key: Hashable, steps: Steps[T]) -> T:
        """Where `steps` yields, other keys can pass it, and it ends if its caller has left."""
        loop, line, busy_s = asyncio.get_running_loop(), self._lines[key], 0.0

        def advance() -> list[T]:
            """Holds the result, once there is one."""
            nonlocal busy_s
            started, until = time.thread_time(), time.monotonic() + SLICE_S
            try:
                while time.monotonic() < until:
                    next(steps)
                return []
            except StopIteration as end:
                return [end.value]
            finally:
                busy_s += time.thread_time() - started

        def end_turn(_: object) -> None:
            rest_s = REST * max(busy_s - FREE_S, 0)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(loop.call_later, rest_s, line.release)

        await line.acquire()
        running = self._thread.submit(without_collecting, advance)
        try:
            while not (result := await asyncio.wrap_future(running)):
                running = self._thread.submit(without_collecting, advance)
            return result[0]
        finally:
            running.add_done_callback(end_turn)  # A caller who leaves does not end a step.
