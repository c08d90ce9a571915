"""The listener: ScorerService, standard health and reflection."""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

from scorer_service.access.gate import Gate
from scorer_service.address import join_address, local_address
from scorer_service.errors import SetupError
from scorer_service.intake.limits import MAX_REQUEST_BYTES
from scorer_service.rpc.handlers import SERVICE_NAME, service_handler
from scorer_service.rpc.telemetry import Telemetry
from scorer_service.service.pipeline import Pipeline
from scorer_service.service.readiness import Readiness
from scorer_service.service.served_model import ServedModel
from scorer_service.settings import Settings

UNLIMITED = 2**31 - 1
OPTIONS = [
    # Otherwise a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # Above our own limit, so that a request somewhat past it gets our reason and message.
    ("grpc.max_receive_message_length", 4 * MAX_REQUEST_BYTES),
    # Envoy pings to find a replica that has frozen. By default gRPC would hang up on it.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    # gRPC cancels calls that wait for our handler: from 1,000 of them, or after 30 seconds. Each
    # must reach it, so that a caller who is turned away learns why, and when to come back.
    ("grpc.server.max_pending_requests", UNLIMITED),
    ("grpc.server.max_pending_requests_hard_limit", UNLIMITED),
    ("grpc.server_max_unrequested_time_in_server", UNLIMITED),
]
# After draining, for the last responses to leave.
GRACE_S = 5


class Listener(NamedTuple):
    port: int
    local_target: str  # For a client in this process. It needs no TLS.
    drain: Callable[[], Awaitable[None]]


@contextlib.asynccontextmanager
async def serving(
    model: ServedModel,
    gate: Gate,
    settings: Settings,
    registry: CollectorRegistry | None = None,
    on_failed_probe: Callable[[], Awaitable[None]] | None = None,
) -> AsyncIterator[Listener]:
    """Listen while the context is open."""
    standard_health = health.aio.HealthServicer()

    async def announce(serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in ("", SERVICE_NAME):
            await standard_health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    readiness = Readiness(model.probe, announce, on_failed_probe)
    pipeline = Pipeline(model, gate, readiness, settings)
    telemetry = Telemetry(registry or CollectorRegistry())
    telemetry.watch("serving", "1 while requests are accepted.", lambda: readiness.serving)
    telemetry.watch("requests_running", "Requests admitted.", lambda: readiness.running)
    telemetry.watch(
        "tokens_queued",
        "Their tokens.",
        lambda: pipeline.queued_tokens.held + pipeline.bulk_tokens.held,
    )

    server = grpc.aio.server(options=OPTIONS)
    server.add_generic_rpc_handlers([service_handler(pipeline, telemetry, settings)])
    health_pb2_grpc.add_HealthServicer_to_server(standard_health, server)
    names = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)

    async with contextlib.AsyncExitStack() as stack:
        port = _bind(server, settings)
        local_target = local_address(settings.host, port)
        if settings.tls_cert:  # The certificate need not be valid for loopback.
            local_target = f"unix:{stack.enter_context(tempfile.TemporaryDirectory())}/grpc"
            server.add_insecure_port(local_target)
        await stack.enter_async_context(gate.running())
        await announce(True)
        await server.start()
        stack.push_async_callback(server.stop, GRACE_S)
        stack.push_async_callback(readiness.drain)
        yield Listener(port, local_target, readiness.drain)


def _bind(server: grpc.aio.Server, settings: Settings) -> int:
    address = join_address(settings.host, settings.grpc_port)
    try:
        if settings.tls_cert and settings.tls_key:
            pair = settings.tls_key.read_bytes(), settings.tls_cert.read_bytes()
            return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        return server.add_insecure_port(address)
    except RuntimeError:
        problem = f"cannot listen for gRPC on {address}; is it in use? Choose another --grpc-port"
        raise SetupError(problem) from None
