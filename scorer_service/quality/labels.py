"""Reads labels as people and their programs write them."""

import enum
import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple

from scorer_service.judging.questions import Kind, Question
from scorer_service.spelling import folded

YES_NO_LABELS = {
    **dict.fromkeys(("yes", "y", "true", "t", Decimal(1)), 0),
    **dict.fromkeys(("no", "n", "false", "f", Decimal(0)), 1),
}
# A comma before three digits may group thousands, so that is not taken for a number.
NUMBER = re.compile(r"[+-]?(\d*\.\d+|\d+(,\d\d?)?)")


class Label(NamedTuple):
    line: int
    name: str  # The question's id.
    question: Question
    value: object  # As the file has it.
    in_table: bool
    classes: Sequence[str] = ()  # If the file holds a number, the names that it gives to numbers.
    unit: str = "line"  # What `line` counts.

    def refused(self, reason: str) -> ValueError:
        shown = str(self.value)[:60]
        if self.classes:
            names = str(self.classes)[:200]
            reason += (
                f". The file's Hugging Face metadata names its numbers {names}. Ask a choice with "
                "those options or a score with those levels, or rename the classes"
            )
        return ValueError(f"{self.unit} {self.line}: {self.name}: the label {shown!r} {reason}")


class _Numbering(enum.Enum):
    """What a number on a scale stands for. The value is the first level's number."""

    TEXT = None
    FROM_0 = 0
    FROM_1 = 1

    def level(self, label: Label) -> int | None:
        levels, number = _names(label.question), _spelling(label.value)
        if self.value is None:
            return _find(label.value, levels)
        places = range(self.value, self.value + len(levels))
        return next((index for index, place in enumerate(places) if place == number), None)

    def __str__(self) -> str:
        return "read as text" if self.value is None else f"counted from {self.value}"


def sole_label(cell: object) -> object:
    """Labelling tools write a list, even of one label or none."""
    return next(iter(cell), None) if isinstance(cell, list) and len(cell) < 2 else cell


def read_labels(labels: Sequence[Label], first_level: int | None) -> tuple[list[int], list[str]]:
    """Each label's index into its question's options, and notes. Raises ValueError.

    One number cannot show how a scale is counted, so those under one id are read together.
    """
    indices: dict[int, int] = {}
    scales = defaultdict(list)
    for place, label in enumerate(labels):
        if label.question.kind is Kind.SCORE and _is_number(label.value):
            scales[label.name, _numberings(label, first_level)].append(place)
        else:
            indices[place] = _read_name(label)
    notes = []
    for (name, numberings), places in scales.items():
        numbers = [labels[place] for place in places]
        # The format of `expected` defines a JSON number as an index, so that reading comes first.
        are_indices = not any(label.in_table or isinstance(label.value, str) for label in numbers)
        if are_indices and numberings.numberings == (_Numbering.FROM_0, _Numbering.FROM_1):
            numberings = numberings._replace(ranked=True)
        numbering, levels = _read_numbers(numbers, numberings)
        indices.update(zip(places, levels, strict=True))
        if first_level is None and numbering is _Numbering.FROM_1:
            notes.append(f"{name}: the labels count from 1, as they reach the number of levels.")
        if first_level is None and numbering is _Numbering.FROM_0 and 0 not in levels:
            notes.append(f"{name}: the labels are counted from 0; --first-level 1 counts from 1.")
    return [indices[place] for place in range(len(labels))], notes


def _read_name(label: Label) -> int:
    if isinstance(label.value, list):
        raise label.refused("is a list of several; keep one, or ask a yes-or-no question for each")
    if label.question.kind is Kind.YES_NO:
        if (index := YES_NO_LABELS.get(_spelling(label.value))) is None:
            raise label.refused("is neither yes (true, 1) nor no (false, 0)")
        return index
    names = _names(label.question)
    if (index := _find(label.value, names)) is None:
        raise label.refused(f"is not one of {', '.join(names)[:200]}")
    return index


class _Candidates(NamedTuple):
    numberings: tuple[_Numbering, ...]
    ranked: bool  # Whether the first that fits wins. If not, all that fit must agree.


def _numberings(label: Label, first_level: int | None) -> _Candidates:
    given = () if first_level is None else (_Numbering(first_level),)
    if not any(map(_is_number, _names(label.question))):
        return _Candidates(given or (_Numbering.FROM_0, _Numbering.FROM_1), ranked=False)
    # The option holds for a whole file, so it must not shift a column that spells its levels.
    if label.in_table or isinstance(label.value, str):
        return _Candidates((_Numbering.TEXT, *given), ranked=True)
    if given:
        return _Candidates((*given, _Numbering.TEXT), ranked=True)
    return _Candidates((_Numbering.FROM_0, _Numbering.TEXT), ranked=False)


def _read_numbers(labels: list[Label], candidates: _Candidates) -> tuple[_Numbering, list[int]]:
    readings, misfits = {}, {}
    for numbering in candidates.numberings:
        levels = [numbering.level(label) for label in labels]
        if None in levels:
            misfits[numbering] = labels[levels.index(None)]
        else:
            readings[numbering] = [level for level in levels if level is not None]
    if not readings:
        numbering, last = max(misfits.items(), key=lambda misfit: misfit[1].line)
        others = "".join(
            f"; {other}, {label.unit} {label.line}'s {str(label.value)[:60]!r} is none"
            for other, label in misfits.items()
            if other is not numbering
        )
        raise last.refused(
            f"is none of the levels {', '.join(_names(last.question))[:200]}, "
            f"with numbers {numbering}{others}. "
            "--first-level says whether numbers count from 0 or from 1"
        )
    (numbering, read), *rivals = readings.items()
    for rival, other_read in [] if candidates.ranked else rivals:
        for label, one, other in zip(labels, read, other_read, strict=True):
            if one != other:
                names = _names(label.question)
                raise label.refused(
                    f"is {names[one][:60]!r} {numbering} but {names[other][:60]!r} {rival}, and "
                    "no other label shows which is meant. Pass --first-level 0 or --first-level 1, "
                    "or write the levels' texts"
                    + (" in quotes" if rival is _Numbering.TEXT else "")
                )
    return numbering, read


def _names(question: Question) -> list[str]:
    return [o.description if question.kind is Kind.SCORE else o.name for o in question.options]


def _find(value: object, names: list[str]) -> int | None:
    """The one name that it spells exactly or, failing that, loosely."""
    for spell in (str, _spelling):
        spellings, wanted = [spell(name) for name in names], spell(value)
        if spellings.count(wanted) == 1:
            return spellings.index(wanted)
    return None


def _spelling(value: object) -> str | Decimal:
    """The same in any letter case, and for 2, +2, 02, 2.0 and 2,0."""
    text = folded(str(value))
    return Decimal(text.replace(",", ".")) if NUMBER.fullmatch(text) else text


def _is_number(value: object) -> bool:
    return isinstance(_spelling(value), Decimal)
