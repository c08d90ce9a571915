"""What the verbs share: options, logging, error reporting and shutdown."""

import asyncio
import functools
import logging
import signal
from collections.abc import Callable
from typing import Annotated, ParamSpec

import typer

from scorer_service.errors import ScorerError, SetupError

P = ParamSpec("P")

ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="ID_OR_DIR",
        help="A Hugging Face id, a folder, or none.",
        show_default="Qwen3.5-4B on CUDA, else SmolLM3-3B",
    ),
]
HostOption = Annotated[
    str | None, typer.Option(help="The address to listen on.", show_default="127.0.0.1")
]
PortOption = Annotated[int | None, typer.Option(help="The port for JSON.", show_default="8000")]
MetricsPortOption = Annotated[
    int | None, typer.Option(help="Also serve /metrics on a port of its own.")
]


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        """A request's line is JSON, and stays so."""
        return record.getMessage() if record.name == "scorer_requests" else super().format(record)


def command(verb: Callable[P, None]) -> Callable[P, None]:
    """Faults that the user can mend end in one message, not a traceback."""

    @functools.wraps(verb)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        handler = logging.StreamHandler()
        handler.setFormatter(_LogFormat("%(asctime)s %(levelname)s %(message)s"))
        logging.basicConfig(handlers=[handler])
        for package in ("scorer_service", "rest_bridge"):
            logging.getLogger(package).setLevel(logging.INFO)
        try:
            verb(*args, **kwargs)
        except BrokenPipeError:  # Typer ends quietly on this one.
            raise
        except (SetupError, ScorerError, OSError, UnicodeEncodeError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None

    return run


def stop_signal() -> asyncio.Event:
    """An event that the next SIGINT or SIGTERM sets. A second one ends the process at once."""
    stop, loop, numbers = (
        asyncio.Event(),
        asyncio.get_running_loop(),
        (signal.SIGINT, signal.SIGTERM),
    )

    def begin_stopping(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if not loop.is_closed():
            loop.call_soon_threadsafe(stop.set)

    for number in numbers:
        signal.signal(number, begin_stopping)  # On Windows, a loop takes no signal handlers.
    return stop
