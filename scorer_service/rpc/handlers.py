"""Wraps each method of ScorerService: a bounded upload, a reason for every failure, one report."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import Message

from scorer_service import tracing
from scorer_service.errors import Reason, ScorerError
from scorer_service.rpc.metadata import read_call
from scorer_service.rpc.servicer import Receive, Servicer
from scorer_service.rpc.status import NOT_A_MESSAGE, abort, as_failure
from scorer_service.rpc.stream import Streams
from scorer_service.rpc.telemetry import Telemetry
from scorer_service.service.call import Call
from scorer_service.service.pipeline import Pipeline
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["ScorerService"].full_name

Method = Callable[[Receive, Call], Awaitable[Message]]


def service_handler(pipeline: Pipeline, telemetry: Telemetry, settings: Settings) -> Any:
    proxy_secret = settings.proxy_secret.get_secret_value() if settings.proxy_secret else None

    servicer, streams = Servicer(pipeline), Streams(pipeline, telemetry)

    def reported(name: str, work: Callable[[Any, Call], Awaitable[bytes | None]]) -> Any:
        async def handle(_: object, context: Any) -> bytes | None:
            metadata = context.invocation_metadata()
            call = read_call(metadata, proxy_secret)
            started, status = time.monotonic(), "CANCELLED"
            trailers = (("x-request-id", call.trace.request_id),)
            try:
                with tracing.span(f"{SERVICE_NAME}/{name}", dict(metadata)) as attributes:
                    attributes["scorer.request_id"] = call.trace.request_id
                    response = await work(context, call)
                status = "OK"
                context.set_trailing_metadata(trailers)
                return response
            except asyncio.CancelledError:
                if (left_s := context.time_remaining()) is not None and left_s < 0.01:
                    status = Reason.DEADLINE_EXCEEDED
                raise
            except Exception as error:
                failure = as_failure(error, call)
                status = failure.reason
                await abort(context, failure, trailers)
            finally:
                seconds = time.monotonic() - started
                telemetry.report(
                    "Stream" if name == "EvaluateStream" else name, call, status, seconds
                )

        return handle

    def wrap(name: str, method: Method, request_type: type[Message]) -> Any:
        async def work(context: Any, call: Call) -> bytes:
            receive = partial(_receive, context, request_type, settings.upload_timeout_s)
            return (await method(receive, call)).SerializeToString()

        # On the wire this is the same as a unary call, but the handler starts before the message
        # has arrived. gRPC would wait for it without limit, and report a bad one as UNKNOWN.
        return grpc.stream_unary_rpc_method_handler(reported(name, work))

    methods = {
        "Evaluate": wrap("Evaluate", servicer.evaluate, pb.EvaluateRequest),
        "EvaluateStream": grpc.stream_stream_rpc_method_handler(
            reported("EvaluateStream", streams.serve)
        ),
        "Models": wrap("Models", servicer.models, pb.ModelsRequest),
        "Health": wrap("Health", servicer.health, pb.HealthRequest),
    }
    return grpc.method_handlers_generic_handler(SERVICE_NAME, methods)


async def _receive(context: Any, request_type: type[Message], timeout_s: float) -> Message:
    try:
        async with asyncio.timeout(timeout_s):
            payload = await context.read()
        if isinstance(payload, bytes):
            return request_type.FromString(payload)
    except TimeoutError:
        problem = f"the request did not arrive within {timeout_s:g} seconds"
        raise ScorerError(Reason.UPLOAD_TIMEOUT, problem) from None
    raise ScorerError(Reason.INVALID_REQUEST, NOT_A_MESSAGE)
