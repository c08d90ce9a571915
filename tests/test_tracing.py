import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from scorer_service import tracing
from tests.bodies import system_one

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_a_callers_trace_reaches_the_engine_and_holds_no_text(real, monkeypatch):
    monkeypatch.setattr(tracing, "_exporters", lambda: [exporter])
    exporter, headers = InMemorySpanExporter(), {"traceparent": f"00-{TRACE}-{PARENT}-01"}
    with tracing.exporting("test"):
        real.http.post("/v1/systemone", json=system_one(state="zebra"), headers=headers)
        real.http.post("/v1/systemone", json=system_one(model="zebra"), headers=headers)
    plan, engine, rpc, http, *failed = spans = exporter.get_finished_spans()
    assert {span.context.trace_id for span in spans} == {int(TRACE, 16)}
    parents = [span.parent.span_id for span in (plan, engine, rpc, http)]
    assert parents == [rpc.context.span_id] * 2 + [http.context.span_id, int(PARENT, 16)]
    assert engine.attributes["scorer.computed_tokens"] > 0
    assert [span.status.description for span in failed] == ["UNKNOWN_MODEL"] * 2
    assert "zebra" not in "".join(span.to_json() for span in spans)


@pytest.mark.parametrize(
    ("variables", "module"),
    [
        ({}, "builtins"),
        ({"OTEL_TRACES_EXPORTER": "zipkin, console"}, "sdk.trace.export"),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}, "proto.http"),
        (
            {
                "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1",
                "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc",
            },
            "proto.grpc",
        ),
        ({"OTEL_TRACES_EXPORTER": "console", "OTEL_SDK_DISABLED": "true"}, "builtins"),
    ],
)
def test_the_standard_variables_turn_it_on(monkeypatch, variables, module):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert module in type(next(tracing._exporters(), None)).__module__
