"""Shares the interpreter between callers.

A thread alone does not: it holds the interpreter's lock while it parses, and the event loop and the
engine need that lock hundreds of times for one answer.
"""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator, Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from scorer_service.intake.collector import without_collecting

T = TypeVar("T")
Steps = Generator[None, None, T]

# A job that ends sooner holds nobody up. For each second past it, its key rests for REST seconds.
FREE_S = 0.01
REST = 3
SLICE_S = 0.1  # After this, a job lets others pass at the end of its step.
MOST_JOBS_IN_A_TURN = 256


class _Job:
    def __init__(self, steps: Steps[Any]) -> None:
        self._steps, self.busy_s = steps, 0.0
        self.future = asyncio.Future[Any]()
        self.resolve: Callable[[], None] | None = None  # Once it has ended. For the loop to call.

    def advance(self) -> None:
        started = time.thread_time()
        try:
            without_collecting(self._run_slice)
        except Exception as error:
            self.resolve = partial(self.future.set_exception, error)
        self.busy_s += time.thread_time() - started

    def _run_slice(self) -> None:
        until = time.monotonic() + SLICE_S
        try:
            while time.monotonic() < until and not self.future.cancelled():
                next(self._steps)
        except StopIteration as end:
            self.resolve = partial(self.future.set_result, end.value)

    @property
    def ended(self) -> bool:
        return bool(self.resolve) or self.future.cancelled()


class Turns:
    """Runs jobs one at a time. Keys take turns, and each rests after a job that was costly."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "parser")
        self._lines: dict[Hashable, deque[_Job]] = {}
        self._workers: dict[Hashable, asyncio.Task[None]] = {}

    async def run(self, key: Hashable, job: Callable[[], T]) -> T:
        def one_step() -> Steps[T]:
            yield from ()
            return job()

        return await self.run_in_steps(key, one_step())

    async def run_in_steps(self, key: Hashable, steps: Steps[T]) -> T:
        """Where `steps` yields, other keys can pass it, and it ends if its caller has left."""
        if key not in self._lines:
            self._lines[key] = deque()
            self._workers[key] = asyncio.create_task(self._work(key))
        self._lines[key].append(job := _Job(steps))
        try:
            result: T = await job.future
            return result
        finally:
            del job  # Else an error and its traceback would hold each other.

    async def _work(self, key: Hashable) -> None:
        line, loop = self._lines[key], asyncio.get_running_loop()
        try:
            while line:
                jobs = list(itertools.islice(line, MOST_JOBS_IN_A_TURN))
                await loop.run_in_executor(self._thread, _take_turn, jobs)
                jobs.clear()
                if rest_s := _resolve_ended(line):
                    await asyncio.sleep(rest_s)
        finally:
            del self._lines[key], self._workers[key]
            for job in line:
                job.future.cancel()


def _take_turn(jobs: list[_Job]) -> None:
    """Quick jobs share a turn, as going to the thread and back costs more than one of them."""
    until = time.thread_time() + FREE_S
    for job in jobs:
        job.advance()
        if not job.ended or time.thread_time() > until:
            return


def _resolve_ended(line: deque[_Job]) -> float:
    """Returns how long their key must rest."""
    rest_s = 0.0
    while line and line[0].ended:
        job = line.popleft()
        if job.resolve and not job.future.cancelled():
            job.resolve()
        rest_s += REST * max(job.busy_s - FREE_S, 0)
    return rest_s
