"""How a workflow shows its progress. The commands bring a bar of their own."""

import contextlib
from collections.abc import Callable, Iterator

from tqdm import tqdm

Advance = Callable[[int], None]
Progress = Callable[[int], contextlib.AbstractContextManager[Advance]]  # Takes the number of steps.


def progress_bar(shown: bool) -> Progress:
    @contextlib.contextmanager
    def progress(total: int) -> Iterator[Advance]:
        with tqdm(total=total, disable=not shown) as bar:

            def advance(steps: int) -> None:
                bar.update(steps)

            yield advance

    return progress
