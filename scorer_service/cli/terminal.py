"""Tables and progress bars. Users' text is never read as markup or as an escape sequence."""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text


def _plain(text: str) -> Text:
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text))


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        Console().print(_plain(line), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table()
    for title in header:
        table.add_column(_plain(title), overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    Console().print(table)


@contextlib.contextmanager
def progress(total: int, done: int = 0, title: str = "Scoring") -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar, which is drawn on standard error."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(escape(_plain(title).plain), total=total, completed=done)
        yield lambda rows: bar.advance(task, rows)
