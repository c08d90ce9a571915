"""From the bytes of a request to a checked JSON object."""

import asyncio
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from rest_bridge.compression import ENCODINGS, incomplete
from scorer_service.errors import FieldPath, Problem, Reason, ScorerError
from scorer_service.intake import strict_json
from scorer_service.intake.limits import MAX_REQUEST_BYTES


async def read_body(
    request: web.Request, timeout_s: float, make_room: Callable[[int], Awaitable[None]]
) -> tuple[bytes, str]:
    """The body and its encoding. `make_room` hears of each size it reaches, and may refuse it."""
    if request.content_type.startswith("multipart/"):
        raise ScorerError(Reason.INVALID_REQUEST, "this service reads text only; send a JSON body")
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ENCODINGS:
        raise ScorerError(
            Reason.INVALID_REQUEST, f"Content-Encoding must be one of {', '.join(ENCODINGS)}"
        )
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise _too_large()
    await make_room(request.content_length or 0)
    data = bytearray()
    try:
        async with asyncio.timeout(timeout_s):
            async for piece in request.content.iter_any():
                data += piece
                if len(data) > MAX_REQUEST_BYTES:
                    raise _too_large()
                await make_room(len(data))
    except TimeoutError:
        problem = f"the body did not arrive within {timeout_s:g} seconds"
        raise ScorerError(Reason.UPLOAD_TIMEOUT, problem) from None
    except (web.RequestPayloadError, OSError):
        raise incomplete(encoding) from None
    return bytes(data), encoding


def parse_json(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_REQUEST_BYTES:
        raise _too_large()
    try:
        body = strict_json.parse(data.removeprefix(BOM_UTF8))
    except strict_json.BadJson as error:
        raise _malformed(f"the body {error}", error.path) from None
    if not isinstance(body, dict):
        raise _malformed("the body must be a JSON object")
    return body


def _malformed(message: str, path: FieldPath = ()) -> ScorerError:
    return ScorerError(Reason.INVALID_REQUEST, [Problem(path, message, "json_invalid")])


def _too_large() -> ScorerError:
    return ScorerError(
        Reason.REQUEST_TOO_LARGE, f"the body is over the limit of {MAX_REQUEST_BYTES} bytes"
    )
