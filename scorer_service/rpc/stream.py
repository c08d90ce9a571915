"""One EvaluateStream call. Reading stops while there is no room, which slows the caller down."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from scorer_service import tracing
from scorer_service.access.keys import Key
from scorer_service.engine.contract import Trace
from scorer_service.errors import Reason, ScorerError
from scorer_service.intake.limits import MAX_REQUEST_BYTES, SMALL_REQUEST_BYTES, STREAM_WINDOW
from scorer_service.intake.line import Line
from scorer_service.rpc.outbox import Outbox, drops_unread_responses
from scorer_service.rpc.servicer import MessageSubmission
from scorer_service.rpc.status import as_failure
from scorer_service.rpc.telemetry import Telemetry
from scorer_service.service.call import Call
from scorer_service.service.pipeline import Pipeline
from scorer_service.v1 import scorer_pb2 as pb

WINDOW_BYTES = 2 * MAX_REQUEST_BYTES
MOST_STREAMS, MOST_FOR_A_KEY = 256, 64
CHECK_EVERY_S = 0.5
# A busy stream's requests start in groups, which share a turn at planning and a write to the store.
# Those that wait for room hold their plans, so together they may be only one small request's size.
GATHER_S, GROUP_REQUESTS, GROUP_BYTES = 0.03, 128, SMALL_REQUEST_BYTES
# An ending stream's time to send what is left, and then its caller's to read that. With a check
# before them, they must fit in the GRACE_S of a server that stops.
SEND_S, LINGER_S = 3, 0.5


class Streams:
    def __init__(self, pipeline: Pipeline, telemetry: Telemetry) -> None:
        self._pipeline, self._telemetry = pipeline, telemetry
        self._open = Counter[int]()

    async def serve(self, context: Any, call: Call) -> None:
        key = await self._pipeline.authenticate(call)
        self._pipeline.readiness.require_serving()
        with self._counting(key):
            await context.send_initial_metadata(())  # From here on, no proxy will retry it.
            try:
                await _Stream(self._pipeline, self._telemetry, context, call, key).run()
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None

    @contextlib.contextmanager
    def _counting(self, key: Key) -> Iterator[None]:
        if self._open[key.id] >= MOST_FOR_A_KEY or self._open.total() >= MOST_STREAMS:
            problem = (
                f"a server takes {MOST_STREAMS} streams at once, and {MOST_FOR_A_KEY} for a key"
            )
            raise ScorerError(Reason.OVERLOADED, problem, retry_after_s=1)
        self._open[key.id] += 1
        try:
            yield
        finally:
            self._open[key.id] -= 1


class _Stream:
    def __init__(
        self, pipeline: Pipeline, telemetry: Telemetry, context: Any, call: Call, key: Key
    ) -> None:
        self._pipeline, self._telemetry, self._context = pipeline, telemetry, context
        self._call, self._key = call, key
        self._window = Line(WINDOW_BYTES)  # From a request's arrival until its response has left.
        self._outbox = Outbox(context)
        agent = dict(context.invocation_metadata()).get("user-agent", "")
        # While this holds, ending the stream can destroy responses that have left.
        self._fragile = drops_unread_responses(agent)
        # Those that nothing has been done for, with their parts of `_unadmitted`.
        self._waiting: dict[asyncio.Task[None], int] = {}
        self._unadmitted = Line(GROUP_BYTES)
        self._gathering: asyncio.Event | None = None
        self._answering: set[asyncio.Task[None]] = set()
        self._sending: set[asyncio.Task[None]] = set()
        self._ending: ScorerError | None = None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._group:
                reading = self._group.create_task(self._read())
                await self._watch(reading)
                if self._ending:
                    await self._finish(reading)
        finally:
            owed = self._outbox.unsent_tokens
            if self._ending and self._fragile:
                owed += self._outbox.recent_tokens()
            await self._pipeline.refund(self._key, self._call.trace.request_id, owed)
        if self._ending:
            await asyncio.sleep(LINGER_S)
            raise self._ending

    async def _watch(self, reading: asyncio.Task[None]) -> None:
        """Until all is sent, or the stream must end."""
        while not self._ending and (not reading.done() or self._answering or self._sending):
            await asyncio.wait({reading, *self._answering, *self._sending}, timeout=CHECK_EVERY_S)
            try:
                self._key = await self._pipeline.authenticate(self._call)
                self._pipeline.readiness.require_serving()
            except ScorerError as error:
                self._end(error)

    async def _finish(self, reading: asyncio.Task[None]) -> None:
        """Answer what was admitted. A fragile caller also gets time to finish writing."""
        if self._answering:
            await asyncio.wait(self._answering)
        if last := self._sending | ({reading} if self._fragile else set()):
            await asyncio.wait(last, timeout=SEND_S)
        for task in (reading, *self._sending):
            task.cancel()

    def _end(self, error: ScorerError) -> None:
        self._ending = self._ending or error
        for task in self._waiting.keys() - {asyncio.current_task()}:
            task.cancel()

    async def _read(self) -> None:
        for number in itertools.count():
            if not isinstance(payload := await self._context.read(), bytes):
                self._fragile = False  # It will write no more.
                return
            if not self._ending:
                await self._begin(number, payload)
            elif not self._fragile:
                return

    async def _begin(self, number: int, payload: bytes) -> None:
        size = max(len(payload), WINDOW_BYTES // STREAM_WINDOW)
        part = max(len(payload), GROUP_BYTES // GROUP_REQUESTS)
        if self._key.requests_per_minute is not None:  # One at a time waits for the key's rate.
            part = GROUP_BYTES
        await self._window.take(size)
        if self._gathering and self._unadmitted.held + part > GROUP_BYTES:
            self._gathering.set()  # The group is full.
        await self._unadmitted.take(part)
        if not self._ending:
            gathered = self._gather() if self._answering and part < GROUP_BYTES else None
            task = self._start(self._handle(number, payload, size, gathered), self._answering)
            self._waiting[task] = part
            task.add_done_callback(self._stop_waiting)  # It may be cancelled unstarted.

    def _gather(self) -> asyncio.Event:
        if not self._gathering or self._gathering.is_set():
            self._gathering = asyncio.Event()
            asyncio.get_running_loop().call_later(GATHER_S, self._gathering.set)
        return self._gathering

    def _stop_waiting(self, task: asyncio.Task[None]) -> None:
        self._unadmitted.give_back(self._waiting.pop(task, 0))

    def _start(
        self, work: Coroutine[Any, Any, None], running: set[asyncio.Task[None]]
    ) -> asyncio.Task[None]:
        running.add(task := self._group.create_task(work))
        task.add_done_callback(running.discard)
        return task

    async def _handle(
        self, number: int, payload: bytes, size: int, gathered: asyncio.Event | None
    ) -> None:
        task: Any = asyncio.current_task()
        admit = partial(self._stop_waiting, task)
        # Each has its own charge, and the same one in all of a proxy's attempts.
        trace = Trace(f"{self._call.trace.request_id}.{number}", bulk=True)
        call = replace(self._call, id=f"{self._call.id}.{number}", trace=trace)
        reply, status, started = pb.EvaluateStreamResponse(), "CANCELLED", time.monotonic()
        key, charged_tokens = self._key, 0
        try:
            if gathered:
                await gathered.wait()
            message = pb.EvaluateStreamRequest.FromString(payload)
            reply.id, call.questions = message.id, len(message.request.questions)
            submission = MessageSubmission(message.request)
            with tracing.span("request"):
                response = await self._pipeline.answer_in_bulk(submission, key, call, admit)
            charged_tokens = 0 if key.credit is None else call.input_tokens
            reply.response.CopyFrom(response)
            status = "OK"
        except Exception as error:
            failure = as_failure(error, call)
            if (status := failure.reason) == Reason.UNAVAILABLE:  # No fault of this request's.
                self._end(failure)
                return
            problem = failure.problems[0]
            reply.error.CopyFrom(
                pb.Error(reason=status, message=problem.message, field=problem.field)
            )
        finally:
            self._telemetry.report("EvaluateStream", call, status, time.monotonic() - started)
        sending = self._start(self._outbox.add(reply, charged_tokens), self._sending)
        sending.add_done_callback(lambda _: self._window.give_back(size))
