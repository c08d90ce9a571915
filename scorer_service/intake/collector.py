"""JSON has no cycles, yet the garbage collector's search for them is most of the cost of lists."""

import gc
import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_lock = threading.Lock()
_running = 0
_was_enabled = False  # The program that hosts us may have turned it off itself.


def without_collecting(job: Callable[[], T]) -> T:
    """The job should return nothing of what it parsed, or that is searched after all."""
    global _running, _was_enabled
    with _lock:
        if not _running:
            _was_enabled = gc.isenabled()
        _running += 1
        gc.disable()
    try:
        return job()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # They hold what was parsed.
        raise
    finally:
        with _lock:
            _running -= 1
            if not _running and _was_enabled:
                gc.enable()
