"""The one thread that owns the device, and the queue in front of it."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, InvalidStateError, ThreadPoolExecutor
from typing import Protocol

from scorer_service.engine.batching import share_chunk
from scorer_service.engine.contract import Batch, Prompt, PromptResult, Trace
from scorer_service.engine.job import Job
from scorer_service.errors import Reason, ScorerError, log_fault

logger = logging.getLogger(__name__)

# A job that runs out of memory in chunks this small has no room for its own keys and values.
SMALLEST_CHUNK_TOKENS = 16
# Bulk work yields to single requests, but gets its sure share once it has waited this long.
BULK_PATIENCE_S = 10


class Runner(Protocol):
    """A model that works through jobs in steps. Only the scheduler's thread calls it."""

    layers: int

    def admit(self, job: Job) -> None: ...

    def remaining_tokens(self, job: Job) -> int:
        """Zero once all of the job's lookups are filled."""

    def run(self, shares: Mapping[Job, int]) -> None:
        """Advance each job by about its share of tokens, and add them to its trace.

        Raises MemoryError if the device is full. A call that raises can be made again.
        """

    def release(self, job: Job) -> None:
        """Forget a job, finished or not."""

    def drop_cache(self) -> None: ...


def run_alone(runner: Runner, job: Job, chunk_tokens: int) -> list[PromptResult]:
    """Without a scheduler, on the calling thread."""
    runner.admit(job)
    while runner.remaining_tokens(job):
        runner.run({job: chunk_tokens})
    runner.release(job)
    return job.results()


class Scheduler:
    """An Engine that merges waiting requests into chunks for a Runner."""

    def __init__(self, runner: Runner, batch_tokens: int, thread: Executor | None = None) -> None:
        """Models on one device share its thread, and take turns chunk by chunk."""
        self.thread = thread or ThreadPoolExecutor(1, "device")
        self._runner = runner
        self.layers = runner.layers
        self._batch_tokens = batch_tokens
        self._arrivals: queue.SimpleQueue[Job] = queue.SimpleQueue()
        # Oldest first, each with the most tokens that it may run at once.
        self._active: dict[Job, int] = {}
        self._turn_waiting = threading.Lock()
        self._closed = False

    async def score(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> list[PromptResult]:
        job, arrived = Job(prompts, namespace, trace), time.monotonic()
        if self._closed:
            raise ScorerError(Reason.UNAVAILABLE, "the engine has stopped")
        self._arrivals.put(job)
        self._ask_for_turn()
        try:
            return await asyncio.wrap_future(job.future)
        finally:
            job.trace.queue_s = time.monotonic() - arrived - job.trace.compute_s

    async def aclose(self) -> None:
        self._closed = True
        await asyncio.to_thread(self.thread.shutdown)
        while not self._arrivals.empty():
            self._arrivals.get().future.cancel()
        for job in self._active:
            job.future.cancel()

    def _ask_for_turn(self) -> None:
        if self._turn_waiting.acquire(blocking=False):
            self.thread.submit(self._take_turn)

    def _take_turn(self) -> None:
        self._turn_waiting.release()
        try:
            while not self._arrivals.empty():
                self._active[job := self._arrivals.get()] = self._batch_tokens
                self._runner.admit(job)
            self._step()
        except Exception as error:  # Else every caller would hang.
            log_fault(logger, error, *(job.trace.request_id for job in self._active))
            for job in list(self._active):
                with contextlib.suppress(Exception):
                    self._retire(job, ScorerError(Reason.INTERNAL, "the scheduler failed"))
        if self._active or not self._arrivals.empty():
            self._ask_for_turn()

    def _step(self) -> None:
        if remaining := self._retire_finished():
            neglected = min(remaining, key=lambda job: job.waiting_since)
            if time.monotonic() - neglected.waiting_since < BULK_PATIENCE_S:
                remaining = {j: n for j, n in remaining.items() if not j.trace.bulk} or remaining
                neglected = min(remaining, key=lambda job: job.waiting_since)
            shares = share_chunk(remaining, self._batch_tokens, neglected)
            self._run({job: min(share, self._active[job]) for job, share in shares.items()})
            for job in shares:
                job.waiting_since = time.monotonic()
            self._retire_finished()

    def _retire_finished(self) -> dict[Job, int]:
        """Let go of finished and cancelled jobs, and return the tokens that the others need."""
        remaining = {}
        for job in list(self._active):
            if job.future.cancelled():
                self._retire(job)
            elif tokens := self._runner.remaining_tokens(job):
                remaining[job] = tokens
            else:
                self._retire(job, job.results())
        return remaining

    def _retire(self, job: Job, outcome: list[PromptResult] | ScorerError | None = None) -> None:
        del self._active[job]
        with contextlib.suppress(InvalidStateError):  # The caller may cancel at any moment.
            if isinstance(outcome, ScorerError):
                job.future.set_exception(outcome)
            elif outcome is not None:
                job.future.set_result(outcome)
        self._runner.release(job)

    def _run(self, shares: dict[Job, int]) -> None:
        # Recovery happens outside the handlers, whose tracebacks keep tensors alive.
        try:
            self._run_traced(shares)
            return
        except MemoryError:
            out_of_memory = True
        except Exception as error:
            log_fault(logger, error, *(job.trace.request_id for job in shares))
            out_of_memory = False

        if out_of_memory:
            logger.warning("out of memory in a chunk of %d tokens", sum(shares.values()))
            self._runner.drop_cache()
        if len(shares) > 1:  # Alone, only the job at fault fails again.
            for job, share in shares.items():
                self._run({job: share})
            return
        [(job, share)] = shares.items()
        if not out_of_memory:
            self._retire(job, ScorerError(Reason.ENGINE_FAILURE, "the model failed on this input"))
        elif self._active[job] > SMALLEST_CHUNK_TOKENS:
            self._active[job] = max(share // 2, SMALLEST_CHUNK_TOKENS)
        else:
            message = "the device ran out of memory; retry later or send a shorter state"
            self._retire(job, ScorerError(Reason.OUT_OF_MEMORY, message, retry_after_s=5))

    def _run_traced(self, shares: dict[Job, int]) -> None:
        traces = [job.trace for job in shares]
        started, before = time.monotonic(), sum(trace.computed_tokens for trace in traces)
        self._runner.run(shares)
        for trace in traces:
            trace.compute_s += time.monotonic() - started
        if tokens := sum(trace.computed_tokens for trace in traces) - before:
            traces[0].batches_led.append(Batch(tokens, len(traces)))
