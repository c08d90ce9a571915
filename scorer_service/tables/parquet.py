"""Parquet, a batch of rows at a time. From Parquet to Parquet, every column keeps its type."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from scorer_service.errors import SetupError
from scorer_service.tables.arrow_cells import arrow_cell
from scorer_service.tables.parquet_parts import (
    BATCH_BYTES,
    BATCH_ROWS,
    UNNAMED_INDEX,
    ParquetParts,
    batches_of,
    open_part,
)
from scorer_service.tables.table import ReadOptions, Row, Table, cell_text, is_parquet, plain_cell

TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
Written = tuple[Row, Mapping[str, object]]


def open_parquet(path: Path, options: ReadOptions) -> Table:
    parts = ParquetParts(path)
    names = parts.schema.names
    described = (parts.schema.pandas_metadata or {}).get("columns", ())
    pandas_types = {column.get("field_name"): column.get("numpy_type") for column in described}
    features = [parts.features.get(name, pandas_types.get(name)) for name in names]
    index = [name for name in names if name.startswith(UNNAMED_INDEX) or name == parts.range_index]
    if not (titles := {name: name for name in names if name not in index}):
        raise SetupError(f"{path} has an index, but no column")

    def rows() -> Iterator[Row]:
        numbers = itertools.count(1)
        for batch in parts.batches():
            for place, values in enumerate(zip(*batch.columns, strict=True)):
                cells = dict(zip(names, map(arrow_cell, values, features), strict=True))
                ids = {name: cells.pop(name) for name in index}
                yield Row(next(numbers), cells, as_arrow=batch.slice(place, 1), index_cells=ids)

    notes = [f"Read {len(parts.files)} files from {path}."] if path.is_dir() else []
    return Table(path, options, titles, rows, warnings=notes, index_titles={n: n for n in index})


def rows_as_stored(table: Table) -> Iterator[Row]:
    """With Arrow's own Python values, of which version 0.2.0 took its progress files' digest."""

    def cell(value: Any) -> object:
        try:
            return plain_cell(value.as_py())
        except OverflowError:
            return value.cast(pa.string()).as_py()

    with open_part(table.path) as file:
        names = list(table.titles)
        rows = (row for b in batches_of(file) for row in zip(*b.select(names).columns, strict=True))
        for number, values in enumerate(rows, 1):
            yield Row(number, dict(zip(names, map(cell, values), strict=True)))


def detached(row: Row) -> Row:
    """A copy to keep: the row itself holds its whole batch in memory."""
    columns = [pa.concat_arrays([column]) for column in row.as_arrow.columns]
    return row._replace(as_arrow=pa.RecordBatch.from_arrays(columns, schema=row.as_arrow.schema))


def write_parquet(
    path: Path, rows: Iterable[Written], like: Table, added: Mapping[str, type]
) -> None:
    keeps_types = is_parquet(like.path)
    source = next(like.rows()).as_arrow.schema if keeps_types else _schema_of(like)
    more = pa.schema([(name, TYPES[kind]) for name, kind in added.items()])
    schema = pa.schema([*source, *more], _metadata(source))
    with pq.ParquetWriter(path, schema) as writer:
        for group in _row_groups(rows):
            if keeps_types:
                own = pa.Table.from_batches([row.as_arrow for row, _ in group]).columns
            else:
                own = [_column([row.cells.get(f.name) for row, _ in group], f.type) for f in source]
            new = pa.Table.from_pylist([cells for _, cells in group], more).columns
            writer.write_table(pa.Table.from_arrays(own + new, schema=schema))


def _row_groups(rows: Iterable[Written]) -> Iterator[list[Written]]:
    group, size = [], 0
    for row, added in rows:
        group.append((row, added))
        size += sum(len(cell_text(cell)) for cell in row.cells.values())
        if len(group) == BATCH_ROWS or size >= BATCH_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _metadata(schema: Any) -> dict[bytes, bytes]:
    """pandas would read our columns' names as numbers, if the others' were."""
    metadata = dict(schema.metadata or {})
    if described := schema.pandas_metadata:
        metadata[b"pandas"] = json.dumps(described | {"column_indexes": []}).encode()
    return metadata


def _schema_of(table: Table) -> Any:
    """A column is text unless all of its cells are of one other type."""
    kinds: dict[str, set[type]] = {key: set() for key in table.titles}
    for row in table.rows():
        for key, cell in row.cells.items():
            if cell is not None:
                kind = next((kind for kind in (bool, int, float) if isinstance(cell, kind)), str)
                kinds[key].add(str if isinstance(cell, int) and abs(cell) > 2**53 else kind)
    widened = {key: {float} if found == {int, float} else found for key, found in kinds.items()}
    return pa.schema([(key, TYPES[k.pop() if len(k) == 1 else str]) for key, k in widened.items()])


def _column(cells: list[object], kind: Any) -> Any:
    if kind == pa.string():
        texts = (None if cell is None else cell_text(cell) for cell in cells)
        cells = [text and text.encode(errors="backslashreplace").decode() for text in texts]
    return pa.array(cells, kind)
