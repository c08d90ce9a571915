"""Cuts a long state into overlapping parts at its natural breaks. Nothing is left out."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from scorer_service.judging.answers import Span
from scorer_service.judging.questions import JsonText

# The ends of lines, of sentences and of words. Text is cut at the first kind that is enough.
BREAKS = (
    re.compile(r"\n\s*"),
    re.compile(r"[.!?\u2026]['\")\u201d\u2019]*\s+|[\u3002\uff01\uff1f\u061f\u0964]\s*"),
    re.compile(r"\s+"),
)
OVERLAP = 1 / 4
# A text with more characters than this for each token of room is cut without being counted.
CHARS_FOR_A_TOKEN = 16
# An object with more long fields is a collection, whose short fields are no context for the rest.
MOST_LONG_FIELDS = 8


class PartSize(NamedTuple):
    count: Callable[[str], int]  # A text's length, in tokens or characters.
    usual: int  # Pieces are joined up to this length.
    most: int  # Only a longer piece is cut.

    def of(self, value: object) -> int:
        text = value if isinstance(value, str) else _dumps(value)
        return len(text) if len(text) > CHARS_FOR_A_TOKEN * self.most else self.count(text) or 1


class Part(NamedTuple):
    state: Any
    span: Span


class _Piece(NamedTuple):
    start: int
    stop: int
    length: int


def parts_of(state: str, size: PartSize) -> Iterator[Part]:
    """Each part's state is a string of the same kind. A state that fits is its own only part."""
    value = json.loads(state) if isinstance(state, JsonText) else state
    if size.of(state) <= size.most:
        yield Part(state, _whole(value))
        return
    for part, span in _cut(value, size):
        yield Part(JsonText(_dumps(part)) if isinstance(state, JsonText) else part, span)


def _cut(value: Any, size: PartSize) -> Iterator[Part]:
    if isinstance(value, str):
        for run in _runs(_text_pieces(value, 0, len(value), size, BREAKS), size):
            text, start = value[run[0].start : run[-1].stop], run[0].start
            first = start + len(text) - len(text.lstrip()) if text.strip() else start
            yield Part(text.strip(), Span(first, first + len(text.strip())))
    elif isinstance(value, list):
        for start, stop, cut in _item_runs(value, size):
            parts = (
                ([part.state] for part in _cut(value[start], size)) if cut else [value[start:stop]]
            )
            yield from (Part(part, Span(start, stop)) for part in parts)
    elif isinstance(value, dict) and value:
        yield from _cut_object(value, size)
    else:
        yield Part(value, _whole(value))


def _cut_object(value: dict[str, Any], size: PartSize) -> Iterator[Part]:
    lengths, short = {key: size.of({key: inner}) for key, inner in value.items()}, set[str]()
    taken = 0
    for key in sorted(lengths, key=lengths.__getitem__)[:-1]:
        if taken + lengths[key] <= 2 * size.most:
            short.add(key)
            taken += lengths[key]
    if len(value) - len(short) > MOST_LONG_FIELDS:
        short, taken = set(), 0
    places, long = {key: at for at, key in enumerate(value)}, [k for k in value if k not in short]

    def with_short(fields: dict[str, Any]) -> dict[str, Any]:
        keys = sorted([*short, *fields], key=places.__getitem__)
        return {key: fields.get(key, value[key]) for key in keys}

    # A classifier's rows had their short fields too, so those take up some of the room.
    room = size._replace(usual=max(size.usual - taken, size.usual // 2, 1))
    for start, stop, cut in _item_runs([{key: value[key]} for key in long], room):
        fields = {key: value[key] for key in long[start:stop]}
        if cut:
            for part, span in _cut(value[key := long[start]], room):
                yield Part(with_short({key: part}), _inside(key, span))
        else:
            yield Part(with_short(fields), _whole(fields))


def _item_runs(items: Sequence[Any], size: PartSize) -> Iterator[tuple[int, int, bool]]:
    """Start, stop, and whether it is one item that must be cut."""
    pieces = (_Piece(at, at + 1, size.of(item)) for at, item in enumerate(items))
    for run in _runs(pieces, size):
        yield run[0].start, run[-1].stop, run[0].length > size.most


def _text_pieces(
    text: str, start: int, stop: int, size: PartSize, breaks: Sequence[re.Pattern[str]]
) -> Iterator[_Piece]:
    """They cover the span, and each ends with the space that follows it."""
    if breaks:
        ends: Iterable[int] = (found.end() for found in breaks[0].finditer(text, start, stop))
    else:  # One long word, as in a script without spaces. A character can be four tokens.
        step = max(size.usual // 8, 1)
        ends = range(start + step, stop, step)
    for end in (end for some in (ends, [stop]) for end in some):
        if end > start:
            length = size.of(text[start:end].removesuffix(" "))
            if length > size.most and breaks:
                yield from _text_pieces(text, start, end, size, breaks[1:])
            else:
                yield _Piece(start, end, length)
            start = end


def _runs(pieces: Iterable[_Piece], size: PartSize) -> Iterator[Sequence[_Piece]]:
    """Neighbours that fit a part together are together in one. Each run is valid until the next."""
    run, length = deque[_Piece](), 0
    for piece in pieces:
        if run and length + piece.length > size.usual:
            yield run
            length -= run.popleft().length
            while run and (
                length + piece.length > size.usual
                or (len(run) > 1 and length > OVERLAP * size.usual)
            ):
                length -= run.popleft().length
        run.append(piece)
        length += piece.length
    if run:
        yield run


def _whole(value: Any) -> Span:
    if isinstance(value, dict) and value:
        key = max(value, key=lambda key: len(_dumps(value[key])))
        return _inside(key, _whole(value[key]))
    return Span(0, len(value) if isinstance(value, str | list) else 0)


def _inside(key: str, span: Span) -> Span:
    return span._replace(field=key if span.field is None else f"{key}.{span.field}")


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
