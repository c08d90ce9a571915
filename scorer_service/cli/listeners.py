"""The HTTP listeners of `serve` and `bridge`, and the TLS settings of every connection."""

import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector

from rest_bridge import app, listener, telemetry
from scorer_service.address import join_address
from scorer_service.client.channel import Channel
from scorer_service.errors import SetupError
from scorer_service.settings import Settings


def start_telemetry() -> CollectorRegistry:
    telemetry.request_log.setLevel(logging.INFO)
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def server_tls(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert and not settings.tls_key:
        return None
    if not settings.tls_cert or not settings.tls_key:
        raise SetupError("TLS needs both SCORER_TLS_CERT and SCORER_TLS_KEY")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    with _explained("SCORER_TLS_CERT and SCORER_TLS_KEY must be a PEM certificate and its key"):
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password="")
    return context


def url(settings: Settings, address: str) -> str:
    return f"{'https' if settings.tls_cert else 'http'}://{address}"


@contextlib.asynccontextmanager
async def bridging(
    settings: Settings,
    channel: Channel,
    registry: CollectorRegistry,
    *,
    alone: bool,
    grpc_port: int | None = None,
) -> AsyncIterator[int]:
    """Serve JSON, and yield the port. Beside a scorer, requests that reach it are logged there."""
    reporter = telemetry.Reporter(registry, log_forwarded=alone)
    application = app.make_app(
        channel, reporter, settings.upload_timeout_s, str(grpc_port or channel.port)
    )
    async with (
        contextlib.aclosing(channel),
        _listening(application, settings, settings.port, "JSON", "--port") as port,
    ):
        yield port


@contextlib.asynccontextmanager
async def exposing_metrics(
    settings: Settings, registry: CollectorRegistry
) -> AsyncIterator[list[str]]:
    """Yield a line that says where, if there is a metrics port."""
    if settings.metrics_port is None:
        yield []
        return
    application, wanted = telemetry.metrics_app(registry), settings.metrics_port
    async with _listening(application, settings, wanted, "metrics", "--metrics-port") as port:
        yield [f"Metrics on {url(settings, join_address(settings.host, port))}/metrics"]


@contextlib.asynccontextmanager
async def _listening(
    application: listener.Application, settings: Settings, port: int, what: str, flag: str
) -> AsyncIterator[int]:
    opening = listener.listening(
        application, settings.host, port, server_tls(settings), drain_s=settings.timeout_s
    )
    async with contextlib.AsyncExitStack() as stack:
        address = join_address(settings.host, port)
        with _explained(f"cannot listen for {what} on {address}, so choose another {flag}"):
            bound_port = await stack.enter_async_context(opening)
        yield bound_port


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"{problem}: {error.strerror}") from None
