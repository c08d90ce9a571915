"""The orders in which a choice's options are shown and compared."""

import re
import unicodedata
from dataclasses import replace
from decimal import Decimal

from scorer_service.judging.questions import Kind, Option, Question

# With its sign, its groups of thousands and its decimals.
NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?)")


def canonical(question: Question) -> Question:
    """The same for every order of a choice's options. It is a key, and is never shown."""
    if question.kind is Kind.CHOICE:
        return replace(question, options=tuple(sorted(question.options)))
    return question


def as_people_sort(question: Question) -> Question:
    if question.kind is Kind.CHOICE:
        return replace(question, options=tuple(sorted(question.options, key=_sort_key)))
    return question


def places_in(shown: Question, question: Question) -> list[int]:
    """For each option of the question, its place in `shown`, which has it in any order."""
    if question.kind is not Kind.CHOICE:  # Levels have no names, and keep their order.
        return list(range(len(shown.options)))
    places = {option.name: place for place, option in enumerate(shown.options)}
    return [places[option.name] for option in question.options]


def _sort_key(option: Option) -> tuple[list[str | Decimal], str]:
    """Numbers by their value, and words whatever their case and accents."""
    letters = unicodedata.normalize("NFKD", option.name.strip()).casefold()
    parts = NUMBER.split("".join(char for char in letters if not unicodedata.combining(char)))
    key = [Decimal(part.replace(",", "")) if at % 2 else part for at, part in enumerate(parts)]
    return key, option.name
