"""Real servers on ephemeral loopback ports, on an event loop in a background thread."""

import asyncio
import contextlib
import dataclasses
import math
import threading
import time

import grpc
import httpx
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from scorer_service.access.gate import Gate
from scorer_service.cli.listeners import bridging
from scorer_service.client.channel import Channel
from scorer_service.engine.contract import PromptResult
from scorer_service.judging.catalogue import Readouts
from scorer_service.rpc.server import serving
from scorer_service.settings import Settings
from scorer_service.v1.scorer_pb2_grpc import ScorerServiceStub

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KEY = "test-key"
AUTH = (("authorization", f"Bearer {KEY}"),)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


class ScriptedEngine:
    """Scripts scores or injects faults, and records what it was asked."""

    layers = 0

    def __init__(self):
        self.reset()

    def reset(self):
        self.scores = lambda prompt: [-math.log(2 * len(prompt.labels))] * len(prompt.labels)
        self.delay_s = 0
        self.open = threading.Event()  # Clear it to hold requests inside the engine.
        self.open.set()
        self.prompts = []
        self.namespaces = []
        self.cancelled = 0
        self.broken = False  # Whether the script applies to the server's own probe too.

    def fail_with(self, error):
        def scores(prompt):
            raise error

        self.scores = scores

    async def score(self, prompts, namespace, trace=None):
        if namespace == "probe" and not self.broken:
            return [PromptResult((-1.0, -1.0))]
        self.prompts += prompts
        self.namespaces.append(namespace)
        try:
            await asyncio.sleep(self.delay_s)
            while not self.open.is_set():
                await asyncio.sleep(0.01)
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        return [PromptResult(tuple(self.scores(prompt))) for prompt in prompts]

    async def aclose(self):
        pass


def altered(model, **changes):
    """The model with parts of its evaluator replaced."""
    if "engine" in changes:
        old = model.evaluator.readouts
        traits = old.traits._replace(layers=changes["engine"].layers)
        changes = {"readouts": Readouts(old.own, traits, old.encoder)} | changes
    return dataclasses.replace(model, evaluator=dataclasses.replace(model.evaluator, **changes))


@contextlib.contextmanager
def in_background(async_context):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def wait(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(60)

    try:
        value = wait(async_context.__aenter__())
        try:
            yield value
        finally:
            wait(async_context.__aexit__(None, None, None))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


@contextlib.asynccontextmanager
async def bridge_to(target, **settings):
    given = Settings(port=0, **settings)
    channel = Channel(target, given.timeout_s)
    async with bridging(given, channel, CollectorRegistry(), alone=True) as port:
        yield f"http://127.0.0.1:{port}"


@dataclasses.dataclass
class Service:
    target: str
    url: str
    stub: ScorerServiceStub
    http: httpx.Client

    def evaluate(self, request, key=KEY, metadata=(), **options):
        return self.stub.Evaluate(request, metadata=(*bearer(key).items(), *metadata), **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextlib.contextmanager
def clients(target, url):
    with (
        grpc.insecure_channel(target) as channel,
        httpx.Client(base_url=url, headers=dict(AUTH), timeout=120) as http,
    ):
        yield Service(target, url, ScorerServiceStub(channel), http)


@contextlib.contextmanager
def running(model, store=None, owned=False, **settings):
    """A scorer and its bridge, joined as `scorer serve` joins them. An owned model stops too."""

    @contextlib.asynccontextmanager
    async def both():
        given, registry = Settings(port=0, grpc_port=0, **settings), CollectorRegistry()
        async with (
            model.running() if owned else contextlib.nullcontext(),
            serving(model, Gate(KEY, store, given.lease_s), given, registry) as scorer,
            bridging(given, Channel(scorer.local_target, 140), registry, alone=False) as port,
        ):
            yield scorer.local_target, f"http://127.0.0.1:{port}"

    with in_background(both()) as addresses, clients(*addresses) as service:
        yield service


def failure(call, *args, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*args, **options)
    return caught.value


def reason_and_field(error):
    info, fields = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    for detail in rpc_status.from_call(error).details:
        detail.Unpack(info)
        detail.Unpack(fields)
    return info.reason, "".join(violation.field for violation in fields.field_violations)


def eventually(condition, within_s=20):
    deadline = time.monotonic() + within_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value
