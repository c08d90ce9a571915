"""Renders a prompt file's Jinja in a process of its own, which bounds its time and memory.

Jinja's sandbox keeps a template from reaching Python, but not from looping or filling the memory.
"""

import contextlib
import functools
import json
import re
import signal
import subprocess
import sys
import threading
import weakref
from typing import Any, NoReturn

from jinja2 import StrictUndefined, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_CPU_S = 2
MOST_MEMORY_BYTES = 2**30
MOST_CHARS = 2**23


class RenderError(Exception):
    """The message may quote the request."""


class Refusal(RenderError):
    """The template turned the request down on purpose."""


class Sandbox:
    def __init__(self, sources: list[str], boundary: str) -> None:
        self._job = {"sources": sources, "boundary": boundary}
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()

    def render(self, variables: dict[str, Any], label_sets: dict[str, Any]) -> list[str]:
        """One text for each source."""
        job = json.dumps(self._job | {"variables": variables, "label_sets": label_sets})
        with self._lock:
            if not self._process or self._process.poll() is not None:
                pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                # In a session of its own, so that Ctrl-C leaves it to finish what is being drained.
                command = [sys.executable, "-P", __file__]
                self._process = subprocess.Popen(command, start_new_session=True, **pipes)
                weakref.finalize(self, self._process.kill)
            assert self._process.stdout
            with contextlib.suppress(BrokenPipeError):
                print(job, file=self._process.stdin, flush=True)
            if not (line := self._process.stdout.readline()):
                self._process.wait()
                raise RenderError(f"it took more than {MOST_CPU_S} seconds to render")
        reply: list[str] | dict[str, Any] = json.loads(line)
        if isinstance(reply, dict):
            raise (Refusal if reply["refused"] else RenderError)(reply["message"])
        return reply

    def close(self) -> None:
        with self._lock:
            if process := self._process:
                self._process = None
                process.communicate()  # It ends with its input.


def _as_json(value: object, indent: int | None = None, compact: bool = False) -> str:
    if isinstance(value, Undefined):
        return str(value)  # Raises, with its name.
    separators = (",", ":") if compact else None
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=separators)


def _refuse(message: str) -> NoReturn:
    raise Refusal(message)


@functools.cache
def environment() -> ImmutableSandboxedEnvironment:
    jinja = ImmutableSandboxedEnvironment(keep_trailing_newline=True, undefined=StrictUndefined)
    jinja.filters |= {
        "json": _as_json,
        "describe": lambda value: value if isinstance(value, str) else _as_json(value),
        "text": lambda value: value if isinstance(value, str) else _as_json(value, compact=True),
    }
    jinja.tests["matching"] = lambda text, pattern: (
        isinstance(text, str) and bool(re.search(pattern, text))
    )
    return jinja


@functools.cache
def _compiled(source: str) -> Any:
    return environment().from_string(source)


def _render(job: dict[str, Any]) -> list[str]:
    def labels_for(type_: str, count: int) -> list[str]:
        tiers = job["label_sets"].get(type_, [])
        labels: list[str] = next((found for upto, found in tiers if count <= (upto or count)), [])
        return labels[:count] if count <= len(labels) else _refuse(f"no labels for {count} options")

    functions = {"refuse": _refuse, "boundary": lambda: job["boundary"], "labels_for": labels_for}
    texts = [_compiled(source).render(job["variables"] | functions) for source in job["sources"]]
    if sum(map(len, texts)) > MOST_CHARS:
        raise MemoryError
    "".join(texts).encode()
    return texts


def _serve() -> None:
    import resource  # Windows lacks it, and needs it only for a prompt file.

    with contextlib.suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY_BYTES, MOST_MEMORY_BYTES))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)  # Its signal ends the process.
        reply: list[str] | dict[str, Any]
        try:
            reply = _render(json.loads(line))
        except MemoryError:
            reply = {"refused": False, "message": "it grew too large while it was rendered"}
        except Exception as error:
            message = str(error)[:MOST_CHARS] or type(error).__name__
            reply = {"refused": isinstance(error, Refusal), "message": message}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
