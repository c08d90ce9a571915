"""Labelled examples, and their grouping by question."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from textwrap import shorten
from typing import NamedTuple

from scorer_service.judging.ordering import canonical
from scorer_service.judging.questions import Kind, Question

# Below this, a question is reported together with the others that have its id.
MIN_GROUP_ROWS = 10


class Example(NamedTuple):
    line: int
    name: str  # The question's id.
    state: str
    question: Question
    label: int  # An index into the question's options.
    where: str = ""  # In words, such as "line 7 of first.csv" or "row 3".
    taught: tuple[float, ...] | None = None  # Each option's probability, if the model labelled it.

    @property
    def place(self) -> str:
        return self.where or f"line {self.line}"


def option_names(question: Question) -> list[str]:
    """What reports call each option."""
    if question.kind is Kind.SCORE:
        levels = enumerate(question.options)
        return [
            f'level {index} "{shorten(o.description, 30, placeholder="…")}"' for index, o in levels
        ]
    return [o.name.lower() if question.kind is Kind.YES_NO else o.name for o in question.options]


def by_question(examples: Iterable[Example]) -> list[list[Example]]:
    groups = defaultdict(list)
    for example in examples:
        groups[canonical(example.question)].append(example)
    return list(groups.values())


def report_groups(examples: Sequence[Example]) -> dict[str, list[Example]]:
    """Questions that differ from row to row, as in reading comprehension, are pooled by id."""
    groups = []
    rare: dict[tuple[str, Kind], list[Example]] = defaultdict(list)
    for group in by_question(examples):
        if len(group) >= MIN_GROUP_ROWS:
            groups.append(group)
        else:
            rare[group[0].name, group[0].question.kind] += group
    titled, uses = {}, Counter[str]()
    for group in sorted([*groups, *rare.values()], key=lambda group: group[0].line):
        name = group[0].name
        uses[name] += 1
        titled[name if uses[name] == 1 else f"{name} (from line {group[0].line})"] = group
    return titled
