"""OpenTelemetry spans. They are off, and nothing is imported, unless the OTEL_ variables ask."""

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from scorer_service.errors import ScorerError

logger = logging.getLogger(__name__)

HEADERS = ("traceparent", "tracestate")
_tracer: Any = None


@contextlib.contextmanager
def exporting(service: str) -> Iterator[None]:
    """For the whole process. The last spans are sent when the block ends."""
    global _tracer
    if not (exporters := list(_exporters())):
        yield
        return
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    is_named = "unknown_service" not in str(Resource.create().attributes["service.name"])
    provider = TracerProvider(
        resource=Resource.create({} if is_named else {"service.name": service})
    )
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = provider.get_tracer("scorer-service")
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


@contextlib.contextmanager
def span(name: str, caller: Mapping[str, str] | None = None) -> Iterator[dict[str, Any]]:
    """Yield a dict for its attributes, which must hold no user's text. `caller` is its headers."""
    attributes: dict[str, Any] = {}
    if not _tracer:
        yield attributes
        return
    from opentelemetry import propagate, trace

    # An exception's message can quote the request, so only its reason is kept.
    options: dict[str, Any] = {"record_exception": False, "set_status_on_exception": False}
    if caller is not None:
        parent = propagate.extract({key: caller[key] for key in HEADERS if key in caller})
        options |= {"context": parent, "kind": trace.SpanKind.SERVER}
    with _tracer.start_as_current_span(name, **options) as current:
        try:
            yield attributes
        except Exception as error:
            reason = error.reason if isinstance(error, ScorerError) else type(error).__name__
            current.set_status(trace.StatusCode.ERROR, str(reason))
            raise
        finally:
            current.set_attributes(attributes)


def onward_headers() -> dict[str, str]:
    """Those that make the current span the parent of a call."""
    headers: dict[str, str] = {}
    if _tracer:
        from opentelemetry import propagate

        propagate.inject(headers)
    return headers


def _exporters() -> Iterator[Any]:
    def otlp(name: str) -> str | None:
        return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(
            f"OTEL_EXPORTER_OTLP_{name}"
        )

    names = os.getenv("OTEL_TRACES_EXPORTER") or ("otlp" if otlp("ENDPOINT") else "none")
    if names == "none" or os.getenv("OTEL_SDK_DISABLED", "").lower() == "true":
        return
    from importlib.metadata import entry_points

    for name in map(str.strip, names.lower().split(",")):
        if name == "otlp":
            name = "otlp_proto_grpc" if otlp("PROTOCOL") == "grpc" else "otlp_proto_http"
        if found := entry_points(group="opentelemetry_traces_exporter", name=name):
            yield found[name].load()()
        else:  # The variable may be meant for all programs on the host.
            logger.warning("the trace exporter %r is not installed; use otlp or console", name)
