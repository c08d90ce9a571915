"""The one thread that owns a device. The models on it take turns, chunk by chunk."""

import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

from scorer_service.engine.fair_share import PAUSE_S, FairShare, Party

T = TypeVar("T")


class Queue(Protocol):
    """One model's jobs. Neither method raises."""

    def waiting(self) -> set[Party]:
        """Take in the new jobs, and say who has work left."""

    def run_chunk(self, parties: Collection[Party]) -> Mapping[Party, int]:
        """Return the tokens that each was given."""


class DeviceThread:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "device")
        self._queues = deque[Queue]()  # The one that ran last is last.
        self._shares = FairShare()
        self._woken = threading.Event()
        self._turn_waiting = threading.Lock()
        self.closed = False

    def add(self, queue: Queue) -> None:
        self._executor.submit(self._queues.append, queue)

    def run_soon(self, work: Callable[[], T]) -> Future[T]:
        return self._executor.submit(work)

    def wake(self) -> None:
        self._woken.set()
        self._ask_for_turn()

    def close(self) -> None:
        """Waits for the chunk that is running."""
        self.closed = True
        self._executor.shutdown()

    def _ask_for_turn(self) -> None:
        # A task for each turn, so that the interpreter can exit between two of them.
        if not self.closed and self._turn_waiting.acquire(blocking=False):
            self._executor.submit(self._take_turn)

    def _take_turn(self) -> None:
        self._turn_waiting.release()
        self._woken.clear()
        waiting = {queue: queue.waiting() for queue in self._queues}
        if not (parties := set[Party]().union(*waiting.values())):
            return
        started = time.monotonic()
        due = self._shares.due(parties, started)
        if queue := next((queue for queue in waiting if due & waiting[queue]), None):
            self._queues.remove(queue)
            self._queues.append(queue)
            tokens = queue.run_chunk(due)
            self._shares.expect_more(tokens, time.monotonic())
        else:
            self._woken.wait(PAUSE_S)
            tokens = dict.fromkeys(due, 1)
        self._shares.charge(tokens, time.monotonic() - started)
        self._ask_for_turn()
