"""A connection to a scorer. Every failure leaves here as a ScorerError."""

import ssl
from collections.abc import Awaitable
from pathlib import Path
from typing import Any, TypeVar, cast

import grpc
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from scorer_service.errors import SCAN_DEADLINE_ADVICE, Reason, ScorerError, SetupError
from scorer_service.intake.limits import MAX_REQUEST_BYTES
from scorer_service.v1 import scorer_pb2 as pb
from scorer_service.v1 import scorer_pb2_grpc

Metadata = tuple[tuple[str, str], ...]
T = TypeVar("T")

QUICK_CALL_TIMEOUT_S = 10
# The scorer keeps the deadline itself, with a better message. Ours is for one that hangs.
DEADLINE_MARGIN_S = 1
OPTIONS = [
    # By this the server knows that we never pause reading a stream. See rpc/outbox.py.
    ("grpc.primary_user_agent", "scorer-service"),
    # A million prompt token ids and the echoed options can pass the default 4 MiB.
    ("grpc.max_receive_message_length", 32 * 2**20),
    # By default the wait between attempts grows to two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 400),
    # A stream has no deadline, so only pings can find a server that has frozen.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # A proxy set for downloads must not see keys and texts.
    ("grpc.enable_http_proxy", 0),
]


class Channel:
    def __init__(self, target: str, timeout_s: float, trusted: bytes | None = None) -> None:
        """With `trusted` certificates, the connection uses TLS."""
        self.port = target.rpartition(":")[2]
        self._timeout_s = timeout_s + DEADLINE_MARGIN_S
        if trusted:
            credentials = grpc.ssl_channel_credentials(trusted)
            self._channel = grpc.aio.secure_channel(target, credentials, options=OPTIONS)
        else:
            self._channel = grpc.aio.insecure_channel(target, options=OPTIONS)
        self._stub = scorer_pb2_grpc.ScorerServiceStub(self._channel)

    async def aclose(self) -> None:
        await self._channel.close(None)

    async def evaluate(
        self, request: pb.EvaluateRequest, metadata: Metadata, timeout_s: float | None = None
    ) -> pb.EvaluateResponse:
        check_size(request)
        timeout_s = timeout_s or self._timeout_s
        call = self._stub.Evaluate(request, metadata=metadata, timeout=timeout_s)
        return await _result(call, request.scan)

    def open_stream(self, metadata: Metadata) -> Any:
        return self._stub.EvaluateStream(metadata=metadata)

    async def models(self, metadata: Metadata, with_questions: bool = False) -> pb.ModelsResponse:
        request = pb.ModelsRequest(with_questions=with_questions)
        return await _result(
            self._stub.Models(request, metadata=metadata, timeout=QUICK_CALL_TIMEOUT_S)
        )

    async def health(self) -> pb.HealthResponse:
        return await _result(self._stub.Health(pb.HealthRequest(), timeout=QUICK_CALL_TIMEOUT_S))


def trusted_certificates(path: Path | None) -> bytes | None:
    if path is None:
        return None
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise SetupError(
            f"SCORER_TLS_CA must be a PEM file of certificates: {error.strerror}"
        ) from None
    return path.read_bytes()


def check_size(request: pb.EvaluateRequest) -> None:
    if (size := request.ByteSize()) > MAX_REQUEST_BYTES:  # Numbers such as 1e15 grow on the way.
        problem = f"the request has {size} bytes; the limit is {MAX_REQUEST_BYTES}"
        raise ScorerError(Reason.REQUEST_TOO_LARGE, problem)


async def _result(call: Awaitable[T], scans: bool = False) -> T:
    """Cancelling the awaiting task cancels the call."""
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise explained(error, scans) from None


def explained(error: grpc.aio.AioRpcError, scans: bool = False) -> ScorerError:
    info = error_details_pb2.ErrorInfo()
    fields = error_details_pb2.BadRequest()
    retry = error_details_pb2.RetryInfo()
    status = rpc_status.from_call(cast(Any, error))
    for detail in status.details if status else []:
        for message in (info, fields, retry):
            detail.Unpack(message)  # Does nothing where the type differs.

    if info.reason:
        wait_s = retry.retry_delay.ToTimedelta().total_seconds() or None
        for violation in fields.field_violations:
            return ScorerError(info.reason, violation.description, violation.field, wait_s)
        return ScorerError(info.reason, error.details() or "", retry_after_s=wait_s)
    # The rest come from gRPC or a proxy. Their text names internal addresses, so it stays here.
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        advice = f". {SCAN_DEADLINE_ADVICE}" if scans else ""
        return ScorerError(Reason.DEADLINE_EXCEEDED, f"the scorer did not answer in time{advice}")
    if error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return ScorerError(Reason.UNAVAILABLE, "the scorer cannot be reached", retry_after_s=1)
    return ScorerError(Reason.INTERNAL, f"the call to the scorer failed with {error.code().name}")
