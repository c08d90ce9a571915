"""Cuts a long state into overlapping parts at its natural breaks. Nothing is left out."""

import itertools
import json
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from scorer_service.judging.answers import Span
from scorer_service.judging.questions import JsonText

SENTENCE_END = re.compile(r"[.!?\u2026]['\")\u201d\u2019]*\s+|[\u3002\uff01\uff1f\u061f\u0964]\s*")
# The ends of lines, of sentences and of words. Text is cut at the first kind that is enough.
BREAKS = (re.compile(r"\n\s*"), SENTENCE_END, re.compile(r"\s+"))
OVERLAP = 1 / 4
SHORT_ROOM = 2  # An object's short fields may be as long as so many parts.
# A text with more characters than this for each token of room is cut without being counted.
CHARS_FOR_A_TOKEN = 16
# An object with more long fields is a collection, whose short fields are no context for the rest.
MOST_LONG_FIELDS, MOST_FIELDS = 8, 256
# A key or a number with more characters is cut as a text is.
LONGEST_NAME = 200
# Besides marks, these belong to the character before: the joiner, Thai and Lao AM, and skin tones.
CLINGING = re.compile("[\u200d\u0e33\u0eb3\U0001f3fb-\U0001f3ff]")
LONGEST_CLUSTER = 16

Count = Callable[[str], int]  # A text's length, in tokens or characters.


class PartSize(NamedTuple):
    count: Count
    usual: int  # Pieces are joined up to this length.
    most: int  # Only a longer piece is cut.

    def of(self, value: object) -> int:
        """Far past `most`, it says only that, and takes no longer for a larger value."""
        if _room_after(value, far := CHARS_FOR_A_TOKEN * self.most) < 0:
            return far
        text = value if isinstance(value, str) else _dumps(value)
        # To an encoder, any run of unknown characters is one token.
        return max(self.count(text), len(text) // CHARS_FOR_A_TOKEN, 1)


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
    for part, span in _cut(value, size, SHORT_ROOM * size.most):
        yield Part(JsonText(_dumps(part)) if isinstance(state, JsonText) else part, span)


def _cut(value: Any, size: PartSize, spare: int) -> Iterator[Part]:
    """At least one part. `spare` is the room for short fields, at all depths together."""
    if isinstance(value, str):
        yield from _cut_text(value, size)
    elif isinstance(value, int) and len(str(value)) > LONGEST_NAME:
        yield from _cut_text(str(value), size)
    elif isinstance(value, list) and value:
        for start, stop, cut in _item_runs(value, size):
            inner = ([part.state] for part in _cut(value[start], size, spare))
            yield from (Part(p, Span(start, stop)) for p in (inner if cut else [value[start:stop]]))
    elif isinstance(value, dict) and value:
        yield from _cut_object(value, size, spare)
    else:
        yield Part(value, _whole(value))


def _cut_text(text: str, size: PartSize) -> Iterator[Part]:
    """Blank runs are no parts, as they would outvote the words."""
    if not text or text.isspace():
        yield Part("", Span(0, 0))
    for run in _runs(_text_pieces(text, 0, len(text), size, BREAKS), size):
        if words := text[run[0].start : run[-1].stop].lstrip():
            start = run[-1].stop - len(words)
            yield Part(words.rstrip(), Span(start, start + len(words.rstrip())))


def _cut_object(value: dict[str, Any], size: PartSize, spare: int) -> Iterator[Part]:
    short, taken = _short_fields(value, size, spare)
    places, long = {key: at for at, key in enumerate(value)}, [k for k in value if k not in short]

    def with_short(fields: dict[str, Any]) -> dict[str, Any]:
        return dict(sorted((short | fields).items(), key=lambda f: places.get(f[0], len(places))))

    # A classifier's rows had their short fields too, so those take up some of the room. Only the
    # outermost do, or deep nesting would leave none.
    shrunk = size._replace(usual=max(size.usual - taken, size.usual // 2, 1))
    room = shrunk if spare == SHORT_ROOM * size.most else size
    for start, stop, cut in _item_runs(({key: value[key]} for key in long), room):
        if not cut:
            fields = {key: value[key] for key in long[start:stop]}
            yield Part(with_short(fields), _whole(fields))
            continue
        key = name = long[start]
        if len(key) > LONGEST_NAME:  # It is read once, and the value goes by its beginning.
            name = key[: LONGEST_NAME // 8] + "\u2026"
            for words, _ in _cut_text(key, room):
                yield Part(with_short({name: words}), Span(0, 0, key))
        for part, span in _cut(value[key], room, spare - taken):
            yield Part(with_short({name: part}), _inside(key, span))


def _short_fields(value: dict[str, Any], size: PartSize, spare: int) -> tuple[dict[str, Any], int]:
    """Those that go with every part, and their length."""
    if len(value) > MOST_FIELDS:
        return {}, 0
    lengths, short, taken = {key: size.of({key: inner}) for key, inner in value.items()}, {}, 0
    for key in sorted(lengths, key=lengths.__getitem__)[:-1]:
        if taken + lengths[key] <= spare:
            short[key] = value[key]
            taken += lengths[key]
    return (short, taken) if len(value) - len(short) <= MOST_LONG_FIELDS else ({}, 0)


def _item_runs(items: Iterable[Any], size: PartSize) -> Iterator[tuple[int, int, bool]]:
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
        step, last = max(size.usual // 8, 1), start + len(text[start:stop].rstrip())
        ends = (_cluster_end(text, min(at + step, last), last) for at in range(start, last, step))
    for end in itertools.chain(ends, [stop]):
        if end > start:
            length = size.of(text[start:end].removesuffix(" "))
            inner = _text_pieces(text, start, end, size, breaks[1:])
            if length <= size.most or not breaks:
                yield _Piece(start, end, length)
            elif breaks[0] is SENTENCE_END:  # A few words alone say too little.
                for run in _runs(inner, size._replace(usual=(size.usual + size.most) // 2)):
                    yield _Piece(run[0].start, run[-1].stop, sum(piece.length for piece in run))
            else:
                yield from inner
            start = end


def _cluster_end(text: str, at: int, stop: int) -> int:
    """The first place from `at` on that parts no letter from its marks, and no joined emoji."""
    for end in range(at, min(at + LONGEST_CLUSTER, stop)):
        clings = unicodedata.category(text[end])[0] == "M" or CLINGING.match(text, end)
        if not clings and text[end - 1] != "\u200d":
            return end
    return min(at + LONGEST_CLUSTER, stop)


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


def _room_after(value: object, room: int) -> int:
    """Less a lower bound of its characters. It stops counting below zero."""
    if isinstance(value, dict | list):
        inside = itertools.chain.from_iterable(value.items()) if isinstance(value, dict) else value
        for inner in inside:
            if (room := _room_after(inner, room - 1)) < 0:
                break
    return room - len(value) if isinstance(value, str) else room


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
