"""What `fit` learns from: people's labels and, for `--teach`, texts for the model to label."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scorer_service.api.rows.labelled import Source, labelled_rows
from scorer_service.api.rows.questions import check_state
from scorer_service.errors import SetupError
from scorer_service.fits.fit import state_digest
from scorer_service.judging.ordering import canonical
from scorer_service.judging.questions import Question
from scorer_service.quality.examples import Example


class Training(NamedTuple):
    examples: list[Example]
    notes: list[str]  # About the input.
    to_teach: Sequence[Example] = ()  # Their labels mean nothing yet.


def read_training(
    sources: Sequence[Source], first_level: int | None, teach: int | None
) -> Training:
    """With `teach` it reads each source twice, as a text's label may come after the text."""
    examples, notes = list[Example](), list[str]()
    for source in sources:
        rows, said = labelled_rows(source, first_level, teaching=bool(teach))
        examples += [example for row in rows for example in row.examples]
        notes += said
    if not teach:
        return Training(examples, notes)
    to_teach = _draw(sources, examples, teach, notes)
    if not to_teach and not examples:
        raise SetupError(" ".join(["there is no text to learn from.", *notes]))
    if not to_teach:
        notes.append("Every text has a label, so the model labelled none.")
    return Training(examples, notes, to_teach)


class _Draw:
    """The distinct texts with the highest digests: a random sample, whatever the rows' order.

    A larger sample holds a smaller one, so the model's cached results serve again.
    """

    def __init__(self, size: int) -> None:
        self._size, self._heap = size, list[str]()
        self.labelled, self.kept = set[str](), dict[str, Example]()

    def wants(self, digest: str) -> bool:
        has_room = len(self._heap) < self._size or digest > self._heap[0]
        return has_room and digest not in self.kept and digest not in self.labelled

    def add(self, digest: str, example: Example) -> None:
        self.kept[digest] = example
        heapq.heappush(self._heap, digest)
        if len(self._heap) > self._size:
            del self.kept[heapq.heappop(self._heap)]


def _draw(
    sources: Sequence[Source], labelled: Sequence[Example], size: int, notes: list[str]
) -> list[Example]:
    draws = defaultdict[Question, _Draw](lambda: _Draw(size))
    for example in labelled:
        draws[canonical(example.question)].labelled.add(state_digest(example.state))
    refused, first = 0, ""
    for table, entries, _ in sources:
        for line, state, asked, _, problem in entries([]):
            if problem or state is None:
                continue
            try:
                text = check_state(state, where := table.place(line))[1]
            except SetupError as error:
                refused, first = refused + 1, first or str(error)
                continue
            digest = state_digest(text)
            for sent, question, _ in asked.values():
                if (draw := draws[canonical(question)]).wants(digest):
                    draw.add(digest, Example(line, sent.id, text, question, 0, where))
    if refused:
        notes.append(f"Skipped {refused} rows that cannot be asked. The first is {first}.")
    return [example for draw in draws.values() for example in draw.kept.values()]
