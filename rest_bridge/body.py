"""Receives a request's body, within limits of size and time."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web

from rest_bridge.compression import ENCODINGS, incomplete
from scorer_service.errors import Reason, ScorerError
from scorer_service.formats.json_bodies import too_large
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
        raise too_large()
    await make_room(request.content_length or 0)
    data = bytearray()
    try:
        async with asyncio.timeout(timeout_s):
            async for piece in request.content.iter_any():
                data += piece
                if len(data) > MAX_REQUEST_BYTES:
                    raise too_large()
                await make_room(len(data))
    except TimeoutError:
        problem = f"the body did not arrive within {timeout_s:g} seconds"
        raise ScorerError(Reason.UPLOAD_TIMEOUT, problem) from None
    except (web.RequestPayloadError, OSError):
        raise incomplete(encoding) from None
    return bytes(data), encoding
