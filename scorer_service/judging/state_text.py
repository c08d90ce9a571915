"""What a state says, apart from how its JSON is laid out."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence

from scorer_service.judging.questions import JsonText


def values_text(state: str) -> str:
    """A text as it is, or JSON's values without its keys and punctuation."""
    return " ".join(_values(json.loads(state))) if isinstance(state, JsonText) else state


def key_order(states: Sequence[str]) -> tuple[str, ...]:
    """The keys that most of these have, as they first appear. Rarer ones may be people's data."""
    uses = Counter[str]()
    for state in states:
        if isinstance(state, JsonText):
            uses.update(list(dict.fromkeys(_keys(json.loads(state)))))
    return tuple(key for key, count in uses.items() if count > len(states) / 2)


def with_keys_in(order: Sequence[str], state: str) -> str:
    """At every depth. Keys that `order` lacks come last, sorted."""
    if not isinstance(state, JsonText):
        return state
    places = {key: place for place, key in enumerate(order)}

    def ordered(pairs: list[tuple[str, object]]) -> dict[str, object]:
        return dict(sorted(pairs, key=lambda pair: (places.get(pair[0], len(places)), pair[0])))

    return JsonText(json.dumps(json.loads(state, object_pairs_hook=ordered), ensure_ascii=False))


def _values(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _values(inner)
    elif value is not None:
        yield str(value)


def _keys(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield key
            yield from _keys(inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _keys(inner)
