"""Reasons to gRPC statuses."""

import datetime
import logging
from typing import NoReturn

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2
from grpc_status import rpc_status

from scorer_service.errors import Reason, ScorerError, log_fault
from scorer_service.service.call import Call

logger = logging.getLogger(__name__)

ERROR_DOMAIN = "scorer-service"
# Past about 8 KiB of encoded trailers, a client loses the real status.
MAX_MESSAGE_BYTES = 500

CODES: dict[str, grpc.StatusCode] = {
    Reason.INVALID_REQUEST: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.TOO_MANY_TOKENS: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.REQUEST_TOO_LARGE: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.UNKNOWN_MODEL: grpc.StatusCode.NOT_FOUND,
    Reason.UNKNOWN_CLASSIFIER: grpc.StatusCode.NOT_FOUND,
    Reason.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Reason.PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    Reason.INSUFFICIENT_CREDIT: grpc.StatusCode.FAILED_PRECONDITION,
    Reason.RATE_LIMITED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.OUT_OF_MEMORY: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.UPLOAD_TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.DEADLINE_EXCEEDED: grpc.StatusCode.DEADLINE_EXCEEDED,
    Reason.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Reason.ENGINE_FAILURE: grpc.StatusCode.INTERNAL,
    Reason.INTERNAL: grpc.StatusCode.INTERNAL,
}


NOT_A_MESSAGE = "the request is not a valid message of this method's type"


def as_failure(error: Exception, call: Call) -> ScorerError:
    if isinstance(error, ScorerError):
        return error
    if isinstance(error, DecodeError):
        return ScorerError(Reason.INVALID_REQUEST, NOT_A_MESSAGE)
    log_fault(logger, error, call.trace.request_id)
    return ScorerError(Reason.INTERNAL, "the server failed; see its log")


async def abort(
    context: "grpc.aio.ServicerContext[object, object]",
    error: ScorerError,
    trailers: tuple[tuple[str, str], ...],
) -> NoReturn:
    field, problem = error.problems[0].field, error.problems[0].message
    problem = problem.encode()[:MAX_MESSAGE_BYTES].decode(errors="ignore")
    code = CODES[error.reason]
    message = f"{field}: {problem}" if field else problem
    status = status_pb2.Status(code=code.value[0], message=message)
    status.details.add().Pack(error_details_pb2.ErrorInfo(reason=error.reason, domain=ERROR_DOMAIN))
    if field:
        violation = {"field": field, "description": problem}
        status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
    if error.retry_after_s is not None:
        delay = datetime.timedelta(seconds=error.retry_after_s)
        status.details.add().Pack(error_details_pb2.RetryInfo(retry_delay=delay))
    await context.abort(code, message, (*rpc_status.to_status(status).trailing_metadata, *trailers))
