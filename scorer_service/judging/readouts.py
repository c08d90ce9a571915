"""The ways of reading a question: which prompts show it, and how their scores combine."""

import enum
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import NamedTuple

from scorer_service.engine.contract import Reading
from scorer_service.judging.questions import Kind, Option, Question

# With its sign, its groups of thousands and its decimals.
NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?)")


class Readout(enum.StrEnum):
    PLAIN = "plain"  # One prompt, with the options as they were sent.
    BALANCED = "balanced"  # Two prompts, so that a liking for a place in the list cancels out.
    HEAD = "head"  # One question-first prompt, read by a fitted head.


class View(NamedTuple):
    """A question as one prompt shows it."""

    shown: Question
    places: tuple[int, ...]  # For each option as it was sent, its place in `shown`.


def canonical(question: Question) -> Question:
    """The same for every order of a choice's options. It is a key, and is never shown."""
    if question.kind is Kind.CHOICE:
        return replace(question, options=tuple(sorted(question.options)))
    return question


def view_of(question: Question, shown: Question) -> View:
    """`shown` is the question, or a choice with the same options in another order."""
    if shown == question:  # Levels may repeat, so they cannot be found by their text.
        return View(shown, tuple(range(len(shown.options))))
    places = {option: place for place, option in enumerate(shown.options)}
    return View(shown, tuple(places[option] for option in question.options))


def first_shown(question: Question, readout: Readout) -> Question:
    """The question as a readout's first prompt shows it."""
    if readout is Readout.BALANCED and question.kind is Kind.CHOICE:
        return replace(question, options=tuple(sorted(question.options, key=_as_people_sort)))
    return question


def _as_people_sort(option: Option) -> tuple[list[str | Decimal], str]:
    """Numbers by their value, and words whatever their case and accents."""
    letters = unicodedata.normalize("NFKD", option.name.strip()).casefold()
    parts = NUMBER.split("".join(char for char in letters if not unicodedata.combining(char)))
    key = [Decimal(part.replace(",", "")) if at % 2 else part for at, part in enumerate(parts)]
    return key, option.name


def views_for(
    question: Question, readout: Readout, fitted_as: Question | None = None
) -> list[View]:
    """A fit holds only for the order that it was fitted in, so that one is shown."""
    first = view_of(question, fitted_as or first_shown(question, readout))
    # Yes and No are their own labels, so no liking for a letter needs cancelling.
    one_order = question.kind is Kind.YES_NO or len(question.options) == 1
    if readout is not Readout.BALANCED or one_order:
        return [first]
    backwards = replace(question, options=first.shown.options[::-1])
    last = len(question.options) - 1
    return [first, View(backwards, tuple(last - place for place in first.places))]


def mean_scores(views: Sequence[View], readings: Sequence[Reading]) -> list[float]:
    """Each option's log-probability, averaged over the prompts, in the order as sent."""
    by_view = [
        [reading.log_probs[place] for place in view.places]
        for view, reading in zip(views, readings, strict=True)
    ]
    return [math.fsum(scores) / len(views) for scores in zip(*by_view, strict=True)]
