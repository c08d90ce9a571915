"""The words of the lettered prompt. Fits and adapters rest on them, so they never change.

A message is an opening, two parts and a closing. Each ends in a letter and the next begins with
punctuation, which is what lets ChatTokenizer encode them separately.
"""

import re
from dataclasses import replace
from string import ascii_uppercase

from scorer_service.judging.questions import Kind, Option, Question

PROMPT_FORMAT_VERSION = 1

OPENING = "Text"
CLOSINGS = {Kind.CHOICE: ".", Kind.SCORE: ".", Kind.YES_NO: "?"}
ANSWER_OPENING = "Answer:"
YES, NO = "Yes", "No"
NO_INSTRUCTIONS = "Which answer fits the text best?"

_BREAKS = r"\n\r\v\f\x1c-\x1e\x85\u2028\u2029"
_BLANKS = rf"(?:[^\S{_BREAKS}]|[\u200b-\u200f\u2060\ufeff])*+"
_OUR_LINES = (
    rf"(?:Text|Question|Options|Answer):"
    rf"|(?:Pick one|Yes or No|Answer)[.?]?{_BLANKS}(?![^{_BREAKS}])"
)
_POSING = re.compile(rf"([{_BREAKS}])(?={_BLANKS}(?:{_OUR_LINES}))")
_POSING_AS_A_SIDE = re.compile(rf"([{_BREAKS}])(?={_BLANKS}(?:{_OUR_LINES}|{YES}:|{NO}:))")


def quoted(question: Question) -> Question:
    """The question with no line that could pass for one of the prompt's own."""
    if question.verbatim:
        return question
    pattern = _POSING_AS_A_SIDE if question.kind is Kind.YES_NO else _POSING
    options = tuple(
        Option(quote(option.name), quote(option.description)) for option in question.options
    )
    return replace(question, instructions=quote(question.instructions, pattern), options=options)


def quote(text: str, posing: re.Pattern[str] = _POSING) -> str:
    return text if text.isprintable() else posing.sub(r"\1> ", text)


def labels_for(question: Question) -> list[str]:
    count = len(question.options)
    if question.kind is Kind.YES_NO:
        return [option.name for option in question.options]
    if count <= len(ascii_uppercase):
        return list(ascii_uppercase[:count])
    # Of equal length and without leading zeros, so that no label is a prefix of another.
    first = 10 if count <= 90 else 100
    return [str(number) for number in range(first, first + count)]


def answer(label: str) -> str:
    return f"{ANSWER_OPENING} {label}"


def message(state: str, question: Question) -> str:
    return OPENING + state_part(state) + question_part(quoted(question)) + CLOSINGS[question.kind]


def state_part(state: str) -> str:
    return f': "{quote(state)}"\n\nQuestion'


def question_part(question: Question) -> str:
    labels = labels_for(question)
    if question.kind is Kind.YES_NO:
        lines = [option_line(option) for option in question.options if option.description]
        lines.append(" or ".join(labels))
    else:
        lines = [
            f"{label}. {option_line(o)}" for label, o in zip(labels, question.options, strict=True)
        ]
        lines = ["Options:", *lines, "Pick one"]
    return "\n".join([f": {question.instructions or NO_INSTRUCTIONS}", *lines])


def worked_examples() -> list[tuple[str, str]]:
    """Turns before the real one. They teach a small model the form, and are always cached."""

    def ask(kind: Kind, state: str, instructions: str, *names: str) -> str:
        return message(state, Question(kind, instructions, tuple(Option(n, "") for n in names)))

    train, topics = (
        "Is there a train to the coast on Sundays?",
        ("food", "health", "travel", "music"),
    )
    soup, heats = "The soup was a little too warm.", ("Freezing", "Slightly warm", "Boiling")
    coat, thanks = "I have to wear a coat and gloves today.", "Thanks, see you at noon."
    return [
        (ask(Kind.CHOICE, train, "What is this about?", *topics), answer("C")),
        (ask(Kind.YES_NO, coat, "Is it cold?", YES, NO), answer(YES)),
        (ask(Kind.SCORE, soup, "How hot was the soup?", *heats), answer("B")),
        (ask(Kind.YES_NO, thanks, "Is this a complaint?", YES, NO), answer(NO)),
    ]


def option_line(option: Option) -> str:
    text = ": ".join(filter(None, [option.name, option.description]))
    # Indented, a second line cannot pass for another option.
    return "\n   ".join(text.splitlines())
