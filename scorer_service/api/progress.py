"""How a workflow shows its progress. The commands bring a bar of their own."""

import contextlib
from collections.abc import Iterator

from tqdm import tqdm

from scorer_service.quality.progress import Advance, Progress


def progress_bar(shown: bool) -> Progress:
    @contextlib.contextmanager
    def progress(total: int, *, title: str = "") -> Iterator[Advance]:
        with tqdm(total=total, desc=title, disable=not shown) as bar:

            def advance(steps: int) -> None:
                bar.update(steps)

            yield advance

    return progress
