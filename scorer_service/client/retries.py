"""Calls that outlast a full queue, a rate limit or a restart, until their deadline."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError

import grpc

from scorer_service.client.channel import Channel, Metadata, check_size, explained
from scorer_service.errors import Reason, ScorerError, Unavailable
from scorer_service.v1 import scorer_pb2 as pb

Outcome = pb.EvaluateResponse | ScorerError
GOODBYE_S = 1  # For the server to end a stream that has no more requests.
QUIET_S = 1


async def evaluate(
    channel: Channel, request: pb.EvaluateRequest, metadata: Metadata, timeout_s: float
) -> pb.EvaluateResponse:
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            return await channel.evaluate(request, metadata, max(deadline - time.monotonic(), 1e-3))
        except Unavailable as error:
            await _wait_or_raise(error, deadline)


async def _wait_or_raise(error: ScorerError, deadline: float) -> None:
    wait_s = (error.retry_after_s or 1) * random.uniform(1, 1.25)  # So that callers spread out.
    if not isinstance(error, Unavailable) or time.monotonic() + wait_s > deadline:
        raise error from None
    await asyncio.sleep(wait_s)


class Stream:
    """One EvaluateStream. If its server goes, it opens another and sends what is unanswered."""

    def __init__(self, channel: Channel, metadata: Metadata, patience_s: float) -> None:
        """`patience_s` is how long the server may be away."""
        self._channel, self._metadata, self._patience_s = channel, metadata, patience_s
        self._unanswered: dict[str, tuple[pb.EvaluateRequest, Future[Outcome]]] = {}
        self._unsent = asyncio.Queue[str]()
        self._ids = map(str, itertools.count())
        self._failure: Exception | None = None
        self._away_since: float | None = None
        self._ending = False

    def send(self, request: pb.EvaluateRequest, outcome: Future[Outcome]) -> None:
        """A request's own error is its outcome. The whole stream's is the future's exception."""
        try:
            check_size(request)
        except ScorerError as error:
            return _resolve(outcome, error)
        if self._failure:
            return _resolve(outcome, self._failure, raised=True)
        self._unanswered[id_ := next(self._ids)] = request, outcome
        return self._unsent.put_nowait(id_)

    def end(self, cancel_run: Callable[[], object]) -> None:
        """With all answered it half-closes, so that the server does not count it as cancelled."""
        if self._unanswered:
            cancel_run()
        else:
            self._ending = True
            self._unsent.put_nowait("")
            asyncio.get_running_loop().call_later(GOODBYE_S, cancel_run)

    def end_when_quiet(self, cancel_run: Callable[[], object], before: int | None = None) -> None:
        """Cancelling while answers flow would lose those that are paid for and on their way."""
        if (now := len(self._unanswered)) == before:
            cancel_run()
        else:
            asyncio.get_running_loop().call_later(QUIET_S, self.end_when_quiet, cancel_run, now)

    async def run(self) -> None:
        try:
            while not self._ending and (error := await self._one_call()):
                if not self._away_since or not self._unanswered:
                    self._away_since = time.monotonic()
                await _wait_or_raise(error, self._away_since + self._patience_s)
        except Exception as error:
            self._failure = error
        finally:
            self._failure = self._failure or ScorerError(
                Reason.UNAVAILABLE, "the scorer was closed"
            )
            for _, outcome in self._unanswered.values():
                _resolve(outcome, self._failure, raised=True)

    async def _one_call(self) -> ScorerError | None:
        call, self._unsent = self._channel.open_stream(self._metadata), asyncio.Queue()
        for id_ in self._unanswered:
            self._unsent.put_nowait(id_)

        async def write() -> None:
            with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # Reading says why.
                while id_ := await self._unsent.get():
                    await call.write(
                        pb.EvaluateStreamRequest(id=id_, request=self._unanswered[id_][0])
                    )
                await call.done_writing()

        writing = asyncio.create_task(write())
        try:
            while (reply := await call.read()) is not grpc.aio.EOF:
                self._away_since, error = None, reply.error
                failed = error.reason and ScorerError(error.reason, error.message, error.field)
                _resolve(self._unanswered.pop(reply.id)[1], failed or reply.response)
        except grpc.aio.AioRpcError as error:
            failure = explained(error)
            if failure.reason != Reason.INTERNAL or error.code() is grpc.StatusCode.UNIMPLEMENTED:
                return failure
        finally:
            writing.cancel()
            call.cancel()
        if self._ending:
            return None
        try:  # When a write fails, gRPC reports that in place of why the stream ended.
            await self._channel.models(self._metadata)
        except ScorerError as error:
            return error
        return ScorerError(Reason.UNAVAILABLE, "the scorer ended the stream")


def _resolve(future: Future[Outcome], value: Outcome | Exception, raised: bool = False) -> None:
    with contextlib.suppress(InvalidStateError):  # Its caller may have left.
        (future.set_exception if raised else future.set_result)(value)  # type: ignore[arg-type]
