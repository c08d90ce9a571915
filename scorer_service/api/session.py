"""A connection to a scorer, on an event loop of its own. So it works beside any other loop."""

import asyncio
import contextlib
import functools
import os
import queue
import threading
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
)
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from scorer_service.access.key_file import new_key, read_key
from scorer_service.client import retries
from scorer_service.client.channel import Channel, Metadata, trusted_certificates
from scorer_service.client.retries import Outcome
from scorer_service.errors import ScorerError, SetupError
from scorer_service.intake.limits import STREAM_WINDOW
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

if TYPE_CHECKING:
    from scorer_service.fits.registry import Registry
    from scorer_service.service.served_model import ServedModel

T = TypeVar("T")
Sendable = pb.EvaluateRequest | ScorerError
Send = Callable[[Sendable], Future[Outcome]]
Work = Callable[["ServedModel"], Coroutine[Any, Any, T]]

# A server of our own has one caller, who can wait.
NO_DEADLINE_S = 10**6
PRIVATE = {"host": "127.0.0.1", "grpc_port": 0, "tls_cert": None, "timeout_s": NO_DEADLINE_S}
ADVICE: dict[str, str] = {
    "UNAUTHENTICATED": "it does not know this key; check SCORER_API_KEY",
    "UNAVAILABLE": "it is not available; SCORER_TARGET takes HOST:PORT of its gRPC port",
}


class Session:
    def __init__(
        self, settings: Settings, language_model: bool = True, fitting: bool = False
    ) -> None:
        """With no target it loads the model, on this thread so that Ctrl-C can interrupt that."""
        refuse_fork()
        self._target = settings.target
        self._streams = set[Future[None]]()
        self.timeout_s = settings.timeout_s if settings.target else NO_DEADLINE_S
        self._model = None
        if not settings.target:
            from scorer_service.service.served_model import load_model

            self._model = load_model(settings, language_model, fitting)
        connecting = _own_server(settings, self._model) if self._model else _remote(settings)
        self._loop, self._stack = asyncio.new_event_loop(), contextlib.AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, name="scorer", daemon=True)
        self._thread.start()
        try:
            self._channel, key = self._start(self._stack.enter_async_context(connecting)).result()
        except BaseException:
            self.close()
            raise
        self._metadata: Metadata = (("authorization", f"Bearer {key}"),)

    def close(self) -> None:
        async def finish() -> None:
            await self._stack.aclose()
            for task in (others := asyncio.all_tasks() - {asyncio.current_task()}):
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        if self._thread.is_alive():
            futures.wait(self._streams.copy(), retries.GOODBYE_S)
            self._start(finish()).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
            self._model = None

    def rest(self) -> None:
        """Another session in this process takes over the work."""
        if self._model:
            self._model.rest()

    @property
    def registry(self) -> "Registry | None":
        """Of its own model's fits."""
        return self._model.registry if self._model else None

    def run(self, work: Work[T]) -> T:
        """Run `work(model)` on the loop that serves the model. Ctrl-C cancels it."""
        running = self.begin(work)
        try:
            while not running.done():
                futures.wait([running], 0.2)  # On Windows, Ctrl-C does not interrupt a wait.
            return running.result()
        finally:
            running.cancel()

    def begin(self, work: Work[T]) -> Future[T]:
        """`run` without the wait. Cancelling the future cancels the work."""
        self._require_open()
        if not self._model:
            raise SetupError(f"this needs a model in this process, not a target ({self._target})")
        return self._start(work(self._model))

    def models(self) -> pb.ModelsResponse:
        """Also the quick way to learn that the address or the key is wrong."""
        try:
            return self._start(self._channel.models(self._metadata, with_questions=True)).result()
        except ScorerError as error:
            problem = ADVICE.get(error.reason, error)
            raise SetupError(f"cannot use the scorer at {self._target}: {problem}") from None

    def evaluate(
        self, request: pb.EvaluateRequest, timeout_s: float | None = None
    ) -> Future[pb.EvaluateResponse]:
        """Cancelling the future cancels the call."""
        timeout_s = self.timeout_s if timeout_s is None else timeout_s
        return self._start(retries.evaluate(self._channel, request, self._metadata, timeout_s))

    @contextlib.contextmanager
    def stream(self, stop: Future[None] | None = None) -> Iterator[Send]:
        """Yield a function that sends a request. An error in its place is its own outcome.

        Once `stop` is done, the stream fails what is unanswered as soon as answers stop coming.
        """
        stream = retries.Stream(self._channel, self._metadata, self.timeout_s)

        def send(request: Sendable) -> Future[Outcome]:
            self._require_open()
            outcome = Future[Outcome]()
            if isinstance(request, ScorerError):
                outcome.set_result(request)
            else:
                self._loop.call_soon_threadsafe(stream.send, request, outcome)
            return outcome

        self._streams.add(running := self._start(stream.run()))
        running.add_done_callback(self._streams.discard)
        if stop:
            stop.add_done_callback(lambda _: self._soon(stream.end_when_quiet, running.cancel))
        try:
            yield send
        finally:
            self._soon(stream.end, running.cancel)

    def in_order(
        self, requests: Iterable[Sendable], stop: Future[None] | None = None
    ) -> Iterator[Future[Outcome]]:
        """Each future is done."""
        with self.stream(stop) as send:
            pending = deque[Future[Outcome]]()
            for request in requests:
                pending.append(send(request))
                while pending and (len(pending) == STREAM_WINDOW or pending[0].done()):
                    yield _finished(pending.popleft())
            while pending:
                yield _finished(pending.popleft())

    async def when_done(
        self, requests: AsyncIterable[Sendable]
    ) -> AsyncGenerator[Future[Outcome], None]:
        """`in_order` for the caller's loop. An answer does not wait for the next request."""
        pending, room = (
            asyncio.Queue[Future[Outcome] | None](),
            asyncio.Semaphore(STREAM_WINDOW - 1),
        )

        async def feed(send: Send) -> None:
            try:
                async for request in requests:
                    pending.put_nowait(send(request))
                    await room.acquire()
            finally:
                pending.put_nowait(None)

        with self.stream() as send:
            feeding = asyncio.create_task(feed(send))
            try:
                while outcome := await pending.get():
                    with contextlib.suppress(ScorerError):
                        await asyncio.wrap_future(outcome)
                    yield outcome
                    room.release()
                await feeding
            finally:
                feeding.cancel()

    def as_they_come(
        self, work: Iterable[tuple[T, pb.EvaluateRequest]]
    ) -> Iterator[tuple[T, Outcome]]:
        """For a caller who saves each answer, as it is paid for."""
        pending: dict[Future[Outcome], T] = {}
        finished = queue.SimpleQueue[Future[Outcome]]()
        with self.stream() as send:
            for item, request in work:
                pending[outcome := send(request)] = item
                outcome.add_done_callback(finished.put)
                while len(pending) == STREAM_WINDOW or not finished.empty():
                    yield pending.pop(outcome := finished.get()), outcome.result()
            while pending:
                yield pending.pop(outcome := finished.get()), outcome.result()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        self._require_open(work)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def _soon(self, callback: Callable[..., object], *arguments: object) -> None:
        """A stream can outlive its session, as in an iterator that was left unfinished."""
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(callback, *arguments)

    def _require_open(self, unused: Coroutine[Any, Any, Any] | None = None) -> None:
        if not self._thread.is_alive():
            if unused:
                unused.close()
            refuse_fork()  # A fork leaves the thread behind.
            raise SetupError("this scorer is closed")


@functools.cache
def _first_pid() -> int:
    """Of the process that started gRPC. A forked child inherits the value."""
    return os.getpid()


def refuse_fork() -> None:
    if _first_pid() != os.getpid():
        raise SetupError(
            "this process was forked from one that had used a scorer, and gRPC does not survive a "
            'fork; start processes with spawn, as in multiprocessing.get_context("spawn")'
        )


def _finished(outcome: Future[Outcome]) -> Future[Outcome]:
    if not outcome.done():
        refuse_fork()  # There, it would never finish.
        outcome.exception()
    return outcome


Connecting = contextlib.AbstractAsyncContextManager[tuple[Channel, str]]


def _remote(settings: Settings) -> Connecting:
    key = settings.api_key.get_secret_value() if settings.api_key else read_key(settings.data_dir)
    if key is None:
        raise SetupError(f"set SCORER_API_KEY to a key of the scorer at {settings.target}")
    trusted = trusted_certificates(settings.tls_ca)

    @contextlib.asynccontextmanager
    async def connected() -> AsyncIterator[tuple[Channel, str]]:
        channel = Channel(str(settings.target), settings.timeout_s, trusted)
        async with contextlib.aclosing(channel):
            yield channel, key

    return connected()


def _own_server(settings: Settings, model: "ServedModel") -> Connecting:
    """A private server on loopback, so that local and remote answers take the same path."""
    from scorer_service.access.gate import Gate
    from scorer_service.rpc.server import serving

    key, private = new_key(), settings.model_copy(update=PRIVATE)

    @contextlib.asynccontextmanager
    async def connected() -> AsyncIterator[tuple[Channel, str]]:
        async with (
            model.running(),
            serving(model, Gate(key), private) as listener,
            contextlib.aclosing(Channel(listener.local_target, private.timeout_s)) as channel,
        ):
            yield channel, key

    return connected()
