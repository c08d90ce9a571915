"""scorer bridge"""

import asyncio
from typing import Annotated

import typer

from scorer_service import tracing
from scorer_service.address import join_address
from scorer_service.cli import listeners
from scorer_service.cli.common import HostOption, MetricsPortOption, PortOption, stop_signal
from scorer_service.client.channel import Channel, trusted_certificates
from scorer_service.settings import load_settings


def bridge(
    upstream: Annotated[str, typer.Option(metavar="HOST:PORT", help="The scorer's gRPC address.")],
    host: HostOption = None,
    port: PortOption = None,
    metrics_port: MetricsPortOption = None,
) -> None:
    """Serve the JSON formats in front of a running scorer. Loads no model."""
    settings = load_settings(host=host, port=port, metrics_port=metrics_port)

    async def run() -> None:
        stop, registry = stop_signal(), listeners.start_telemetry()
        scorer = Channel(upstream, settings.timeout_s, trusted_certificates(settings.tls_ca))
        async with (
            listeners.exposing_metrics(settings, registry) as lines,
            listeners.bridging(settings, scorer, registry, alone=True) as bound_port,
        ):
            url = listeners.url(settings, join_address(settings.host, bound_port))
            print(f"JSON on {url}", *lines, sep="\n", flush=True)
            await stop.wait()

    with tracing.exporting("scorer-bridge"):
        asyncio.run(run())
