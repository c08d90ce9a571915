"""JSON with no duplicate key, no number that is not finite, and bounded nesting."""

import gc
import math
from typing import Any

import jiter

from scorer_service.errors import FieldPath
from scorer_service.intake.limits import MAX_JSON_DEPTH

TOO_DEEP = f"is nested too deeply; the limit is {MAX_JSON_DEPTH} levels"


class BadJson(ValueError):
    """The message lacks a subject, such as "the body"."""

    def __init__(self, message: str, path: FieldPath = ()) -> None:
        super().__init__(message)
        self.path = path


def parse(data: bytes) -> Any:
    try:
        data.decode()
        value = jiter.from_json(
            data, allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="none"
        )
    except UnicodeDecodeError as error:
        raise BadJson(f"is not UTF-8 (see byte {error.start})") from None
    except ValueError as error:
        too_deep = "recursion limit" in str(error)
        raise BadJson(TOO_DEEP if too_deep else f"is not valid JSON: {error}") from None
    if not _is_sound(value):
        _find_fault(value, [])
    return value


def _is_sound(value: object) -> bool:
    """Level by level, with no Python step for each value: 2 MiB can hold a million of them."""
    level, depth = [value], 0
    while level:
        too_deep = depth == MAX_JSON_DEPTH and not {dict, list}.isdisjoint(map(type, level))
        if too_deep or math.inf in level or -math.inf in level:
            return False
        level, depth = gc.get_referents(*level), depth + 1  # Strings and numbers refer to nothing.
    return True


def _find_fault(value: object, path: list[str | int]) -> None:
    """Slower than `_is_sound`, but it says where."""
    if isinstance(value, float) and math.isinf(value):
        raise BadJson("is not valid JSON: a number is too large", tuple(path))
    if not isinstance(value, dict | list):
        return
    if len(path) >= MAX_JSON_DEPTH:
        raise BadJson(TOO_DEEP, (path[0],))
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(inner, (dict, list, float)):
            path.append(key)
            _find_fault(inner, path)
            path.pop()
