"""The orders in which a choice's options are shown and compared."""

import re
import unicodedata
from dataclasses import replace
from decimal import Decimal

from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.spelling import folded

FINAL_PUNCTUATION = " .!?,;:\u2026\u3002\uff01\uff1f"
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
    exact = {option.name: place for place, option in enumerate(shown.options)}
    if all(option.name in exact for option in question.options):
        return [exact[option.name] for option in question.options]
    loose = {bare(name): place for name, place in exact.items()}
    return [loose[bare(option.name)] for option in question.options]


def loosely(question: Question) -> Question:
    """Like `canonical`, and the same whatever the spacing, final punctuation and letter case.

    A name keeps its case, as that can be all that tells two options apart.
    """
    options = tuple(Option(bare(o.name), bare(folded(o.description))) for o in question.options)
    if len({option.name for option in options}) < len({option.name for option in question.options}):
        return canonical(question)
    return canonical(Question(question.kind, bare(folded(question.instructions)), options))


def outline(question: Question) -> tuple[Kind, list[str]]:
    """What a caller's code relies on: the type, and the options' names or the number of levels."""
    return question.kind, sorted(bare(option.name) for option in question.options)


def bare(text: str) -> str:
    return " ".join(text.split()).rstrip(FINAL_PUNCTUATION)


def _sort_key(option: Option) -> tuple[list[str | Decimal], str]:
    """Numbers by their value, and words whatever their case and accents."""
    letters = unicodedata.normalize("NFKD", option.name.strip()).casefold()
    parts = NUMBER.split("".join(char for char in letters if not unicodedata.combining(char)))
    key = [Decimal(part.replace(",", "")) if at % 2 else part for at, part in enumerate(parts)]
    return key, option.name
