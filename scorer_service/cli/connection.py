"""A scorer for verbs that ask questions: SCORER_TARGET, or else one of their own."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import NamedTuple, TypeVar

from scorer_service.access.gate import Gate
from scorer_service.access.key_file import new_key, read_key
from scorer_service.cli.listeners import remote_channel
from scorer_service.client.channel import Channel, Metadata
from scorer_service.errors import ScorerError, SetupError
from scorer_service.rpc.server import serving
from scorer_service.service.served_model import ServedModel, load_model
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

T = TypeVar("T")

IN_FLIGHT = 32
# A server of our own has one caller, who can wait.
PRIVATE = {"host": "127.0.0.1", "grpc_port": 0, "tls_cert": None, "timeout_s": 10**6}


class Connection(NamedTuple):
    channel: Channel
    metadata: Metadata

    async def stream(
        self, work: Iterable[tuple[T, pb.EvaluateRequest]]
    ) -> AsyncIterator[tuple[T, pb.EvaluateResponse | ScorerError]]:
        """Yield each item with its result as it comes, with enough in flight to fill batches."""
        waiting = iter(work)
        running: dict[asyncio.Task[pb.EvaluateResponse | ScorerError], T] = {}
        try:
            while True:
                for item, request in itertools.islice(waiting, IN_FLIGHT - len(running)):
                    running[asyncio.create_task(self._patiently(request))] = item
                if not running:
                    return
                done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                # Answers first: they are paid for, and a refusal may end the run.
                for task in sorted(done, key=lambda task: isinstance(task.result(), ScorerError)):
                    yield running.pop(task), task.result()
        finally:
            for task in running:
                task.cancel()

    async def _patiently(self, request: pb.EvaluateRequest) -> pb.EvaluateResponse | ScorerError:
        while True:
            try:
                return await self.channel.evaluate(request, self.metadata)
            except ScorerError as refusal:
                if refusal.reason not in ("OVERLOADED", "RATE_LIMITED"):
                    return refusal
                await asyncio.sleep(refusal.retry_after_s or 1)


def connect(settings: Settings) -> contextlib.AbstractAsyncContextManager[Connection]:
    """Call it before starting the event loop, so that Ctrl-C can interrupt a download."""
    if not settings.target:
        return _own_server(load_model(settings), settings)
    key = settings.api_key.get_secret_value() if settings.api_key else read_key(settings.data_dir)
    if key is None:
        raise SetupError(f"set SCORER_API_KEY to a key of the scorer at {settings.target}")
    return _remote(settings, settings.target, key)


@contextlib.asynccontextmanager
async def _remote(settings: Settings, target: str, key: str) -> AsyncIterator[Connection]:
    advice = {
        "UNAUTHENTICATED": "it does not know this key; check SCORER_API_KEY",
        "UNAVAILABLE": "it is not available; SCORER_TARGET takes HOST:PORT of its gRPC port",
    }
    async with _connection(partial(remote_channel, settings, target), key) as connection:
        try:
            await connection.channel.models(connection.metadata)
        except ScorerError as refusal:
            problem = advice.get(refusal.reason, refusal)
            raise SetupError(f"cannot use the scorer at {target}: {problem}") from None
        yield connection


@contextlib.asynccontextmanager
async def _own_server(model: ServedModel, settings: Settings) -> AsyncIterator[Connection]:
    """A private server on loopback, so that local and remote answers take the same path."""
    key, private = new_key(), settings.model_copy(update=PRIVATE)
    async with (
        model.running(),
        serving(model, Gate(key), private) as listener,
        _connection(partial(Channel, listener.local_target, private.timeout_s), key) as connection,
    ):
        yield connection


@contextlib.asynccontextmanager
async def _connection(dial: Callable[[], Channel], key: str) -> AsyncIterator[Connection]:
    """A channel belongs to the event loop that makes it, so it is dialled only here."""
    async with contextlib.aclosing(dial()) as channel:
        yield Connection(channel, (("authorization", f"Bearer {key}"),))
