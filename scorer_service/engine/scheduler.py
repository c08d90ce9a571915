"""One model's queue: it merges waiting requests into chunks, and recovers from faults."""

import asyncio
import contextlib
import logging
import queue
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Protocol

from scorer_service.engine.batching import share_chunk
from scorer_service.engine.contract import Batch, Prompt, PromptResult, Trace
from scorer_service.engine.device_thread import DeviceThread
from scorer_service.engine.fair_share import Party
from scorer_service.engine.job import Job
from scorer_service.errors import Reason, ScorerError, log_fault

logger = logging.getLogger(__name__)

# A job that runs out of memory in chunks this small has no room for its own keys and values.
SMALLEST_CHUNK_TOKENS = 16
# Chunks that had to shrink double again after a while, as what filled the memory may have gone.
# That while doubles at each failure.
SHORTEST_REGROW_S, LONGEST_REGROW_S = 5, 300

Outcome = list[PromptResult] | ScorerError
Waiter = asyncio.Future[list[PromptResult]]  # The device's thread only asks if it is cancelled.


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
    """An Engine that runs a Runner on a device's thread."""

    def __init__(
        self, runner: Runner, batch_tokens: int, thread: DeviceThread | None = None
    ) -> None:
        """Models on one device share its thread, so closing one stops them all."""
        self._runner = runner
        self.layers = runner.layers
        self._batch_tokens = self._chunk_tokens = batch_tokens
        self._resized_at, self._regrow_s = 0.0, SHORTEST_REGROW_S
        self._arrivals: queue.SimpleQueue[tuple[Job, Waiter]] = queue.SimpleQueue()
        self._waiters: dict[Job, Waiter] = {}
        self._ended = defaultdict[asyncio.AbstractEventLoop, list[tuple[Waiter, Outcome]]](list)
        self._remaining: dict[Job, int] = {}  # Oldest first, with the tokens that each needs.
        self.thread = thread or DeviceThread()
        self.thread.add(self)

    async def score(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> list[PromptResult]:
        job, arrived = Job(prompts, namespace, trace), time.monotonic()
        if self.thread.closed:
            raise ScorerError(Reason.UNAVAILABLE, "the engine has stopped")
        before_s = job.trace.compute_s  # A scan and a shortlist come back with the same trace.
        self._arrivals.put((job, waiter := Waiter()))
        waiter.get_loop().call_soon(self.thread.wake)  # After the jobs that came with this one.
        try:
            return await waiter
        finally:
            computed_s = job.trace.compute_s - before_s
            job.trace.queue_s += max(time.monotonic() - arrived - computed_s, 0)

    async def aclose(self) -> None:
        await asyncio.to_thread(self.thread.close)
        while not self._arrivals.empty():
            self._arrivals.get()[1].cancel()
        for waiter in self._waiters.values():
            waiter.cancel()

    def waiting(self) -> set[Party]:
        with self._failing_all_on_a_fault():
            while not self._arrivals.empty():
                job, waiter = self._arrivals.get()
                self._remaining[job], self._waiters[job] = 0, waiter
                self._runner.admit(job)
            self._retire_finished()
        self._hand_over()
        if not self._arrivals.empty():
            self.thread.wake()
        return set(map(_party, self._remaining))

    def run_chunk(self, parties: Collection[Party]) -> Counter[Party]:
        self._regrow()
        remaining = {job: n for job, n in self._remaining.items() if _party(job) in parties}
        neglected = min(remaining, key=lambda job: job.waiting_since)
        shares, given = share_chunk(remaining, self._chunk_tokens, neglected), Counter[Party]()
        with self._failing_all_on_a_fault():
            self._run(shares)
            self._retire_finished()
        self._hand_over()
        for job, share in shares.items():
            job.waiting_since = time.monotonic()
            given[_party(job)] += share
        return given

    @contextlib.contextmanager
    def _failing_all_on_a_fault(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Else every caller would hang.
            log_fault(logger, error, *(job.trace.request_id for job in self._remaining))
            for job in list(self._remaining):
                with contextlib.suppress(Exception):
                    self._retire(job, ScorerError(Reason.INTERNAL, "the scheduler failed"))

    def _retire_finished(self) -> None:
        for job in list(self._remaining):
            if self._waiters[job].cancelled():
                self._retire(job)
            elif tokens := self._runner.remaining_tokens(job):
                self._remaining[job] = tokens
            else:
                self._retire(job, job.results())

    def _retire(self, job: Job, outcome: Outcome | None = None) -> None:
        del self._remaining[job]
        waiter = self._waiters.pop(job)
        if outcome is not None:
            self._ended[waiter.get_loop()].append((waiter, outcome))
        self._runner.release(job)

    def _hand_over(self) -> None:
        """A chunk's callers wake together, and so can share what they do next."""
        while self._ended:
            loop, ended = self._ended.popitem()
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_resolve, ended)

    def _regrow(self) -> None:
        if doublings := int((time.monotonic() - self._resized_at) / self._regrow_s):
            if self._chunk_tokens == self._batch_tokens:
                self._regrow_s = SHORTEST_REGROW_S
            self._resize(self._chunk_tokens << min(doublings, 32))

    def _resize(self, chunk_tokens: int) -> None:
        self._chunk_tokens = min(chunk_tokens, self._batch_tokens)
        self._resized_at = time.monotonic()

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
            logger.warning("out of memory in a chunk of %d tokens", tokens := sum(shares.values()))
            self._runner.drop_cache()
            if self._chunk_tokens > SMALLEST_CHUNK_TOKENS:
                self._resize(max(tokens // 2, SMALLEST_CHUNK_TOKENS))
                self._regrow_s = min(2 * self._regrow_s, LONGEST_REGROW_S)
                return
        if len(shares) > 1:  # Alone, only the job at fault fails again.
            for job, share in shares.items():
                self._run({job: share})
            return
        [job] = shares
        if out_of_memory:
            self._resize(self._batch_tokens)  # The job was too large, and not the chunks.
            message = "the device ran out of memory; retry later or send a shorter state"
            self._retire(job, ScorerError(Reason.OUT_OF_MEMORY, message, retry_after_s=5))
        else:
            self._retire(job, ScorerError(Reason.ENGINE_FAILURE, "the model failed on this input"))

    def _run_traced(self, shares: dict[Job, int]) -> None:
        traces = [job.trace for job in shares]
        started, before = time.monotonic(), sum(trace.computed_tokens for trace in traces)
        self._runner.run(shares)
        for trace in traces:
            trace.compute_s += time.monotonic() - started
        if tokens := sum(trace.computed_tokens for trace in traces) - before:
            traces[0].batches_led.append(Batch(tokens, len(traces)))


def _resolve(ended: list[tuple[Waiter, Outcome]]) -> None:
    for waiter, outcome in ended:
        if waiter.cancelled():
            continue
        if isinstance(outcome, ScorerError):
            waiter.set_exception(outcome)
        else:
            waiter.set_result(outcome)


def _party(job: Job) -> Party:
    return job.namespace if job.trace.bulk else None
