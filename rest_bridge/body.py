"""From the bytes of a request to a checked JSON object."""

import asyncio
import contextlib
import math
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import jiter
from aiohttp import web

from rest_bridge.compression import ENCODINGS, incomplete
from rest_bridge.refusal import Path, Problem, Refusal
from scorer_parsing.nesting import has_container, levels

MAX_BODY_BYTES = 2 * 2**20
MAX_HELD_BYTES = 16 * MAX_BODY_BYTES
# One key cannot take the rest, so it cannot shut the others out.
KEY_SHARE = 0.9
MAX_JSON_DEPTH = 64
TOO_DEEP = f"the body is nested too deeply; the limit is {MAX_JSON_DEPTH} levels"


class BodyBudget:
    """Bounds the bytes of large bodies that are held at once."""

    def __init__(self) -> None:
        self._held: dict[object, tuple[str, int]] = {}

    @contextlib.contextmanager
    def share(self, key: str) -> Iterator[Callable[[int], None]]:
        """Yield a function that sets how much one request holds, or refuses it."""

        def hold(size: int) -> None:
            self._held[hold] = key, min(size, MAX_BODY_BYTES)
            total = sum(held for _, held in self._held.values())
            own = sum(held for holder, held in self._held.values() if holder == key)
            if total > MAX_HELD_BYTES or own > MAX_HELD_BYTES * KEY_SHARE:
                del self._held[hold]
                raise Refusal("OVERLOADED", "too many large requests at once", retry_after_s=1)

        try:
            yield hold
        finally:
            self._held.pop(hold, None)


async def read_body(
    request: web.Request, timeout_s: float, make_room: Callable[[int], Awaitable[None]]
) -> tuple[bytes, str]:
    """The body and its encoding. `make_room` hears of each size it reaches, and may refuse it."""
    if request.content_type.startswith("multipart/"):
        raise Refusal("INVALID_REQUEST", "this service reads text only; send a JSON body")
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding not in ENCODINGS:
        raise Refusal("INVALID_REQUEST", f"Content-Encoding must be one of {', '.join(ENCODINGS)}")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    await make_room(request.content_length or 0)
    data = bytearray()
    try:
        async with asyncio.timeout(timeout_s):
            async for piece in request.content.iter_any():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise _too_large()
                await make_room(len(data))
    except TimeoutError:
        problem = f"the body did not arrive within {timeout_s:g} seconds"
        raise Refusal("UPLOAD_TIMEOUT", problem) from None
    except (web.RequestPayloadError, OSError):
        raise incomplete(encoding) from None
    return bytes(data), encoding


def parse_json(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BODY_BYTES:
        raise _too_large()
    try:
        data.decode()
        body = jiter.from_json(
            data.removeprefix(BOM_UTF8),
            allow_inf_nan=False,
            catch_duplicate_keys=True,
            cache_mode="none",
        )
    except UnicodeDecodeError as error:
        raise _malformed(f"the body is not UTF-8 (see byte {error.start})") from None
    except ValueError as error:
        too_deep = "recursion limit" in str(error)
        raise _malformed(TOO_DEEP if too_deep else f"the body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise _malformed("the body must be a JSON object")
    if not _is_sound(body):
        _find_fault(body, [])
    return body


def _is_sound(body: dict[str, Any]) -> bool:
    for depth, level in enumerate(levels(body)):
        too_deep = depth == MAX_JSON_DEPTH and has_container(level)
        if too_deep or math.inf in level or -math.inf in level:
            return False
    return True


def _find_fault(container: dict[str, Any] | list[Any], path: list[str | int]) -> None:
    """Slower than `_is_sound`, but it says where."""
    if len(path) >= MAX_JSON_DEPTH:
        raise _malformed(TOO_DEEP, (path[0],))
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        if isinstance(value, (dict, list)):
            path.append(key)
            _find_fault(value, path)
            path.pop()
        elif isinstance(value, float) and math.isinf(value):
            raise _malformed("the number is too large", (*path, key))


def _malformed(message: str, path: Path = ()) -> Refusal:
    return Refusal("INVALID_REQUEST", [Problem(path, message, "json_invalid")])


def _too_large() -> Refusal:
    return Refusal("REQUEST_TOO_LARGE", f"the body is over the limit of {MAX_BODY_BYTES} bytes")
