"""One EvaluateStream call. Reading stops while there is no room, which slows the caller down."""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from scorer_service import tracing
from scorer_service.access.keys import Key
from scorer_service.engine.contract import Trace
from scorer_service.errors import Reason, ScorerError
from scorer_service.intake.limits import MAX_REQUEST_BYTES, STREAM_WINDOW
from scorer_service.intake.line import Line
from scorer_service.rpc.servicer import MessageSubmission
from scorer_service.rpc.status import as_failure
from scorer_service.rpc.telemetry import Telemetry
from scorer_service.service.call import Call
from scorer_service.service.pipeline import Pipeline
from scorer_service.v1 import scorer_pb2 as pb

WINDOW_BYTES = 2 * MAX_REQUEST_BYTES
MOST_STREAMS, MOST_FOR_A_KEY = 256, 64
CHECK_EVERY_S = 0.5
# A client whose write fails may drop the responses that it has not read, so it gets time to.
LINGER_S = 0.5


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
        self._writing = asyncio.Lock()
        self._waiting: set[asyncio.Task[None]] = set()  # Those that nothing has been done for.
        self._ending: ScorerError | None = None

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            reading = group.create_task(self._read(group))
            while not reading.done():
                await asyncio.wait([reading], timeout=CHECK_EVERY_S)
                try:
                    self._key = await self._pipeline.authenticate(self._call)
                    self._pipeline.readiness.require_serving()
                except ScorerError as error:
                    self._end(error)
                if self._ending:
                    reading.cancel()
                    break
        if self._ending:  # What was admitted has been answered by now.
            await asyncio.sleep(LINGER_S)
            raise self._ending

    def _end(self, error: ScorerError) -> None:
        self._ending = self._ending or error
        for task in self._waiting - {asyncio.current_task()}:
            task.cancel()

    async def _read(self, group: asyncio.TaskGroup) -> None:
        for number in itertools.count():
            if not isinstance(payload := await self._context.read(), bytes):
                return
            size = max(len(payload), WINDOW_BYTES // STREAM_WINDOW)
            await self._window.take(size)
            if self._ending:
                return
            admitted = asyncio.Event()
            self._waiting.add(group.create_task(self._handle(number, payload, size, admitted)))
            await admitted.wait()  # So only one plan is held that there is no room for.

    async def _handle(
        self, number: int, payload: bytes, size: int, admitted: asyncio.Event
    ) -> None:
        def admit() -> None:
            self._waiting.discard(task)
            admitted.set()

        task: Any = asyncio.current_task()
        # Each has its own charge, and the same one in all of a proxy's attempts.
        trace = Trace(f"{self._call.trace.request_id}.{number}", bulk=True)
        call = replace(self._call, id=f"{self._call.id}.{number}", trace=trace)
        reply, status, started = pb.EvaluateStreamResponse(), "CANCELLED", time.monotonic()
        try:
            message = pb.EvaluateStreamRequest.FromString(payload)
            reply.id, call.questions = message.id, len(message.request.questions)
            submission = MessageSubmission(message.request)
            with tracing.span("request"):
                response = await self._pipeline.answer_in_bulk(submission, self._key, call, admit)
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
            admit()
            self._telemetry.report("EvaluateStream", call, status, time.monotonic() - started)
        async with self._writing:
            await self._context.write(reply.SerializeToString())
        self._window.give_back(size)
