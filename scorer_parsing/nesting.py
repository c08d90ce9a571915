"""Walks parsed JSON with no Python step for each value: 2 MiB can hold a million of them."""

import gc
from collections.abc import Iterator


def levels(value: object) -> Iterator[list[object]]:
    """Yield the value, then all that it holds, then all that those hold, and so on."""
    level = [value]
    while level:
        yield level
        level = gc.get_referents(*level)  # Strings and numbers refer to nothing.


def has_container(level: list[object]) -> bool:
    return not {dict, list}.isdisjoint(map(type, level))
