"""scorer serve"""

import asyncio
import contextlib
import gc
import json
import os
import shlex
import sys
from typing import Annotated

import typer

from scorer_service import tracing
from scorer_service.access.first_start import first_start_key
from scorer_service.access.gate import Gate
from scorer_service.access.key_file import key_path
from scorer_service.access.store import Store
from scorer_service.address import join_address, local_address
from scorer_service.cli import listeners
from scorer_service.cli.common import (
    HostOption,
    MetricsPortOption,
    ModelOption,
    PortOption,
    stop_signal,
)
from scorer_service.client.channel import Channel
from scorer_service.errors import SetupError
from scorer_service.formats import system_one
from scorer_service.intake.collector import without_collecting
from scorer_service.rpc.server import serving
from scorer_service.service.served_model import ServedModel, load_model
from scorer_service.settings import Settings, load_settings


def serve(
    model: ModelOption = None,
    host: HostOption = None,
    port: PortOption = None,
    grpc_port: Annotated[
        int | None, typer.Option(help="The port for gRPC.", show_default="50051")
    ] = None,
    metrics_port: MetricsPortOption = None,
    no_rest: Annotated[bool, typer.Option("--no-rest", help="Serve gRPC alone.")] = False,
) -> None:
    """Load the model, then serve gRPC and the JSON formats."""
    ports = {"port": port, "grpc_port": grpc_port, "metrics_port": metrics_port}
    settings = load_settings(model=model, host=host, **ports)
    listeners.server_tls(settings)
    configured = settings.api_key.get_secret_value() if settings.api_key else None
    with contextlib.closing(Store(settings)) as store:
        if store.exists or not configured:  # SCORER_API_KEY alone writes nothing to disk.
            store.migrate()
        key = configured or first_start_key(store, settings.data_dir)
        gate = Gate(configured, store, settings.lease_s)
        # Importing makes millions of objects, and searching them for garbage takes seconds.
        served = without_collecting(lambda: load_model(settings))
        asyncio.run(_serve(settings, served, gate, key, with_rest=not no_rest))


async def _serve(
    settings: Settings, model: ServedModel, gate: Gate, key: str | None, with_rest: bool
) -> None:
    from scorer_service.engine.device import cuda_is_lost  # It imports torch, which takes seconds.

    lost = False

    async def stop_if_cuda_is_lost() -> None:
        nonlocal lost
        if lost := await asyncio.to_thread(cuda_is_lost):
            stop.set()

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(tracing.exporting("scorer"))
        await stack.enter_async_context(model.running())
        stop, registry = stop_signal(), listeners.start_telemetry()
        listening = serving(model, gate, settings, registry, stop_if_cuda_is_lost)
        scorer = await stack.enter_async_context(listening)
        lines = [f"gRPC on {join_address(settings.host, scorer.port)}"]
        lines += await stack.enter_async_context(listeners.exposing_metrics(settings, registry))
        if not key:
            lines.append("Callers need a key from: scorer keys add NAME")
        elif not settings.api_key:
            lines.append(f"The API key is in {key_path(settings.data_dir)}")
        if with_rest:
            channel = Channel(scorer.local_target, settings.timeout_s)
            bridge = listeners.bridging(
                settings, channel, registry, alone=False, grpc_port=scorer.port
            )
            port = await stack.enter_async_context(bridge)
            lines.insert(1, f"JSON on {listeners.url(settings, join_address(settings.host, port))}")
            page = listeners.url(settings, local_address(settings.host, port))
            lines += [
                f"Try it in a browser at {page}/ or with:",
                _curl_line(settings, port, model, key),
            ]
        # Else each full collection holds up all calls while it searches the libraries' objects.
        gc.collect()
        gc.freeze()
        print("\n".join(lines), flush=True)
        await stop.wait()
        await scorer.drain()  # With the listeners still open, so that health checks see it.
    if lost:
        raise SetupError("CUDA had an error that only a new process clears; start the server again")


def _curl_line(settings: Settings, port: int, model: ServedModel, key: str | None) -> str:
    if key and sys.stdout.isatty():
        header = shlex.quote(f"Authorization: Bearer {key}")
    elif settings.api_key or not key:  # Anything but a terminal may be a log.
        from_necro = key and os.environ.get("NECRO_API_KEY") == key
        name = "NECRO_API_KEY" if from_necro else "SCORER_API_KEY"
        header = f'"Authorization: Bearer ${{{name}:?export your key first}}"'
    else:
        header = f'"Authorization: Bearer $(cat {shlex.quote(str(key_path(settings.data_dir)))})"'
    damaged = {"damaged": system_one.EXAMPLE["questions"]["damaged"]}
    path, body = "/v1/systemone", system_one.EXAMPLE | {"model": model.id, "questions": damaged}
    if not settings.has_language_model:
        names = [fit.name for fit in model.evaluator.answerable_fits[:1]] or ["NAME"]
        path, body = "/v1/classify", {"state": body["state"], "classifiers": names}
    url = listeners.url(settings, local_address(settings.host, port)) + path
    return (
        f"curl {shlex.quote(url)} -H {header} -H 'Content-Type: application/json' "
        f"-d {shlex.quote(json.dumps(body))}"
    )
