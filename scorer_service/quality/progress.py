"""How long work tells its caller how far it is."""

import contextlib
from collections.abc import Callable
from typing import Protocol

Advance = Callable[[int], None]


class Progress(Protocol):
    def __call__(
        self, total: int, *, title: str = ...
    ) -> contextlib.AbstractContextManager[Advance]:
        """One stage of the work, with this many steps."""


def within(advance: Advance) -> Progress:
    """Stages that all count towards one bar."""
    return lambda total, *, title="": contextlib.nullcontext(advance)


no_progress = within(lambda _: None)
