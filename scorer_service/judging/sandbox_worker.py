"""The program behind sandbox.py: a job on each line of its input, a reply on each of its output."""

import contextlib
import faulthandler
import functools
import json
import re
import signal
import sys
from collections.abc import Iterator
from typing import Any, NoReturn, cast

from jinja2 import StrictUndefined, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_CPU_S = 2
MOST_MEMORY_BYTES = 2**30
MOST_CHARS = 2**23


class RenderError(Exception):
    """The message may quote the request."""


class Refusal(RenderError):
    """The template turned the request down on purpose."""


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


@functools.lru_cache(256)
def _compiled(source: str) -> Any:
    return environment().from_string(source)


def _prompt_file(
    sources: list[str], variables: dict[str, Any], boundary: str, label_sets: dict[str, Any]
) -> list[str]:
    def labels_for(type_: str, count: int) -> list[str]:
        tiers = label_sets.get(type_, [])
        labels: list[str] = next((found for upto, found in tiers if count <= (upto or count)), [])
        return labels[:count] if count <= len(labels) else _refuse(f"no labels for {count} options")

    functions = {"refuse": _refuse, "boundary": lambda: boundary, "labels_for": labels_for}
    return [_compiled(source).render(variables | functions) for source in sources]


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Past it, the process ends."""
    if sys.platform == "win32":  # It has no timer that counts processor time.
        faulthandler.dump_traceback_later(MOST_CPU_S, exit=True)
    else:
        signal.setitimer(signal.ITIMER_PROF, MOST_CPU_S)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _serve() -> None:
    sys.modules["torch"] = cast(Any, None)  # transformers would import it, which takes seconds.
    from transformers.utils.chat_template_utils import render_jinja_template

    kinds: Any = {"prompt_file": _prompt_file, "chat": lambda **a: render_jinja_template(**a)[0]}
    if sys.platform == "linux":  # The other systems have no such limit.
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MOST_MEMORY_BYTES, MOST_MEMORY_BYTES))
    for line in sys.stdin:
        reply: list[str] | dict[str, Any]
        try:
            with _time_limit():
                kind, arguments = json.loads(line)
                reply = kinds[kind](**arguments)
            if sum(map(len, reply)) > MOST_CHARS:
                raise MemoryError
            "".join(reply).encode()
        except MemoryError:
            reply = {"refused": False, "message": "it grew too large while it was rendered"}
        except Exception as error:
            message = str(error)[:MOST_CHARS] or type(error).__name__
            reply = {"refused": isinstance(error, Refusal), "message": message}
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
