"""From labelled examples to the rows that each question is fitted on."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scorer_service.fits.fit import state_digest
from scorer_service.judging.ordering import places_in
from scorer_service.judging.questions import Question
from scorer_service.judging.state_text import key_order, with_keys_in
from scorer_service.quality.copies import FEWEST_GROUPS, Copies, find_copies
from scorer_service.quality.examples import Example, option_names

LISTED_DISAGREEMENTS = 10


class TrainingRows(NamedTuple):
    examples: list[Example]  # One for each state, with its keys and the options in one order.
    key_order: tuple[str, ...]
    copies: Copies
    notes: list[str]


def training_rows(group: Sequence[Example], asked: Question) -> TrainingRows:
    """`group` has one question, which `asked` has with its options as they will be shown."""
    group = _without_overruled(group)
    order = key_order([example.state for example in group])
    same = defaultdict[str, list[Example]](list)
    for example in group:
        state = with_keys_in(order, example.state)
        label, taught = places_in(asked, example.question)[example.label], example.taught
        taught = taught and tuple(taught[place] for place in places_in(example.question, asked))
        example = example._replace(state=state, question=asked, label=label, taught=taught)
        same[state_digest(state)].append(example)
    examples = [repeats[-1] for repeats in same.values()]
    copies = find_copies([example.state for example in examples])
    near = defaultdict[int, list[Example]](list)
    for number, repeats in zip(copies.groups.tolist(), same.values(), strict=True):
        near[number] += repeats

    name, notes = group[0].name, []
    if repeated := len(group) - len(examples):
        notes.append(f"{name}: {repeated} rows repeat a text; its last label was used.")
    if copied := len(examples) - len(near):
        notes.append(
            f"{name}: {copied} rows are near copies of others. All were learned from, but the "
            "figures count each such set once."
        )
    if not copies.known and len(examples) > FEWEST_GROUPS:
        notes.append(
            f"{name}: the rows are a few texts that differ only in numbers, case or punctuation. "
            "Copies could not be held out together, so the figures say nothing about other texts."
        )
    return TrainingRows(examples, order, copies, notes + _disagreements(near.values()))


def _without_overruled(group: Sequence[Example]) -> Sequence[Example]:
    """A person's label wins over the model's, for the same text or a near copy of it."""
    if all(example.taught for example in group) or not any(example.taught for example in group):
        return group
    states = [with_keys_in((), example.state) for example in group]
    names = list(zip(find_copies(states).groups.tolist(), map(state_digest, states), strict=True))
    taken = {name for pair, e in zip(names, group, strict=True) if not e.taught for name in pair}
    return [
        e for pair, e in zip(names, group, strict=True) if not e.taught or taken.isdisjoint(pair)
    ]


def _disagreements(sets: Iterable[list[Example]]) -> list[str]:
    found = [rows for rows in sets if len({e.label for e in rows if not e.taught}) > 1]
    notes = []
    for rows in found[:LISTED_DISAGREEMENTS]:
        names, places = option_names(rows[0].question), defaultdict[int, list[str]](list)
        for example in rows:
            places[example.label].append(example.place)
        listed = (f"{names[label]} on {', '.join(lines[:20])}" for label, lines in places.items())
        notes.append(
            f"{rows[0].name}: labels disagree on near or exact copies: {'; '.join(listed)}."
        )
    if more := found[LISTED_DISAGREEMENTS:]:
        places_of_more = ", ".join(rows[-1].place for rows in more[:100])
        notes.append(f"{more[0][0].name}: they disagree on {len(more)} more: {places_of_more}.")
    return notes
