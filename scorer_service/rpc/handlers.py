"""Wraps each method of ScorerService: a bounded upload, a reason for every failure, one report."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from scorer_service.errors import Reason, ScorerError, log_fault
from scorer_service.rpc.metadata import read_call
from scorer_service.rpc.servicer import Receive, Servicer
from scorer_service.rpc.status import abort
from scorer_service.rpc.telemetry import Telemetry
from scorer_service.service.call import Call
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

logger = logging.getLogger(__name__)

SERVICE_NAME: str = pb.DESCRIPTOR.services_by_name["ScorerService"].full_name

Method = Callable[[Receive, Call], Awaitable[Message]]


def service_handler(servicer: Servicer, telemetry: Telemetry, settings: Settings) -> Any:
    proxy_secret = settings.proxy_secret.get_secret_value() if settings.proxy_secret else None

    def wrap(name: str, method: Method, request_type: type[Message]) -> Any:
        async def handle(_: object, context: Any) -> bytes:
            call = read_call(context.invocation_metadata(), proxy_secret)
            started, status = time.monotonic(), "CANCELLED"
            trailers = (("x-request-id", call.trace.request_id),)
            try:
                receive = partial(_receive, context, request_type, settings.upload_timeout_s)
                response = await method(receive, call)
                status = "OK"
                context.set_trailing_metadata(trailers)
                return response.SerializeToString()
            except asyncio.CancelledError:
                if (left_s := context.time_remaining()) is not None and left_s < 0.01:
                    status = Reason.DEADLINE_EXCEEDED
                raise
            except Exception as error:
                failure = error if isinstance(error, ScorerError) else _unexpected(error, call)
                status = failure.reason
                await abort(context, failure, trailers)
            finally:
                telemetry.report(name, call, status, time.monotonic() - started)

        # On the wire this is the same as a unary call, but the handler starts before the message
        # has arrived. gRPC would wait for it without limit, and report a bad one as UNKNOWN.
        return grpc.stream_unary_rpc_method_handler(handle)

    methods = {
        "Evaluate": wrap("Evaluate", servicer.evaluate, pb.EvaluateRequest),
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
    except DecodeError:
        pass
    problem = "the request is not a valid message of this method's type"
    raise ScorerError(Reason.INVALID_REQUEST, problem)


def _unexpected(error: Exception, call: Call) -> ScorerError:
    log_fault(logger, error, call.trace.request_id)
    return ScorerError(Reason.INTERNAL, "the server failed; see its log")
