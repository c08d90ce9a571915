"""Renders a checkpoint's Jinja in a process of its own, which bounds its time and memory.

Jinja's sandbox keeps a template from reaching Python, but not from looping or filling the memory.
"""

import contextlib
import json
import os
import subprocess
import sys
import threading
from typing import Any

from scorer_service.judging import sandbox_worker
from scorer_service.judging.sandbox_worker import MOST_CPU_S, Refusal, RenderError


class Sandbox:
    """Its process starts on demand, and ends at `close` or with this process."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def render(self, kind: str, **arguments: Any) -> list[str]:
        """Calls the worker's function for that kind of template. Raises RenderError."""
        job = json.dumps([kind, arguments])
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._process = _start_worker()
            assert self._process.stdout
            line = ""
            try:
                with contextlib.suppress(BrokenPipeError):
                    print(job, file=self._process.stdin, flush=True)
                    line = self._process.stdout.readline()
            finally:
                if not line:  # After a Ctrl-C too, or the next job would get this one's reply.
                    self._stop()
            if not line:
                raise RenderError(f"it took more than {MOST_CPU_S} seconds to render")
        reply: list[str] | dict[str, Any] = json.loads(line)
        if isinstance(reply, dict):
            raise (Refusal if reply["refused"] else RenderError)(reply["message"])
        return reply

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()  # Closing its input would not do, as a forked child holds that open.
            process.communicate()


def _start_worker() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", sandbox_worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        # Each of numpy's threads would take its part of the memory that the worker may have.
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"},
        start_new_session=True,  # So that Ctrl-C leaves it to finish what is being drained.
    )


# One for all templates, as a worker takes a second to start. It keeps nothing between jobs.
SANDBOX = Sandbox()
