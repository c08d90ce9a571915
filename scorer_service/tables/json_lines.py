"""The rows of a JSON Lines file. A bad value spoils only its cell."""

import json
from collections.abc import Iterator
from pathlib import Path

import jiter

from scorer_service.errors import SetupError
from scorer_service.tables.records import lines
from scorer_service.tables.table import Row, Unreadable, cell_text, is_blank


def json_rows(path: Path, encoding: str) -> Iterator[Row]:
    for line, text in enumerate(lines(path, encoding), 1):
        if not (text := text.strip().removeprefix("\ufeff")):  # Joined files keep their marks.
            continue
        if not text.startswith("{"):
            raise SetupError(f"{path}: line {line} is not a JSON object; put one on each line")
        try:
            cells = _strict(text)
        except ValueError as error:
            try:
                cells = _cell_by_cell(text)
            except (ValueError, RecursionError):
                problem = str(error).replace("at line 1 column", "at column")
                raise SetupError(
                    f"{path}: line {line} is not one whole JSON object: {problem}"
                ) from None
        # As in a table, the blank row of a lone column is a row.
        if len(cells) == 1 or not all(map(is_blank, cells.values())):
            yield Row(line, cells, text)


def _strict(text: str) -> dict[str, object]:
    return dict(jiter.from_json(text.encode(), allow_inf_nan=False, catch_duplicate_keys=True))


def _cell_by_cell(text: str) -> dict[str, object]:
    """Python writes NaN for a missing value, and a text cut short can end in half an emoji."""
    cells: dict[str, object] = json.loads(
        text,
        parse_constant=lambda word: None if word == "NaN" else word,
        object_pairs_hook=_without_doubts,
    )
    return cells


def _without_doubts(pairs: list[tuple[str, object]]) -> dict[str, object]:
    cells: dict[str, object] = {}
    for typed_key, value in pairs:
        key, text = _encodable(typed_key), cell_text(value)
        if key in cells:
            value = Unreadable(_encodable(text), f"{key!r} is a duplicate key")
        elif (shown := _encodable(text)) != text:
            value = Unreadable(shown, f"{key!r} holds half of a character")
        elif inner := _unreadable_in(value):
            value = Unreadable(text, inner.problem)
        cells[key] = value
    return cells


def _unreadable_in(value: object) -> Unreadable | None:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(_unreadable_in, items)), None)
    return value if isinstance(value, Unreadable) else None


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
