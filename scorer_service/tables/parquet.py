"""Parquet, a batch of rows at a time. From Parquet to Parquet, every column keeps its type."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from scorer_service.errors import SetupError
from scorer_service.tables.table import ReadOptions, Row, Table, cell_text, plain_cell

BATCH_ROWS = 1024
TYPES = {str: pa.string(), float: pa.float64(), int: pa.int64(), bool: pa.bool_()}
PANDAS_INDEX = "__index_level_"


def open_parquet(path: Path, options: ReadOptions) -> Table:
    def rows() -> Iterator[Row]:
        try:
            with pq.ParquetFile(path) as file:
                numbers = itertools.count(1)
                for batch in file.iter_batches(BATCH_ROWS):
                    for place, values in enumerate(zip(*batch.select(names).columns, strict=True)):
                        cells = dict(zip(names, map(_cell, values), strict=True))
                        yield Row(next(numbers), cells, as_arrow=batch.slice(place, 1))
        except (pa.ArrowException, OSError, ValueError) as error:
            raise SetupError(f"{path} is damaged: {error}") from None

    try:
        names = [name for name in pq.read_schema(path).names if not name.startswith(PANDAS_INDEX)]
    except (pa.ArrowException, OSError) as error:
        raise SetupError(f"{path} is not a Parquet file: {error}") from None
    if not names or len(set(names)) < len(names):
        raise SetupError(f"{path} needs at least one column, and a name of its own for each")
    return Table(path, options, {name: name for name in names}, rows)


def write_parquet(
    path: Path,
    rows: Iterable[tuple[Row, Mapping[str, object]]],
    like: Table,
    added: Mapping[str, type],
) -> None:
    is_parquet = next(like.rows()).as_arrow is not None
    source = pq.read_schema(like.path) if is_parquet else _schema_of(like)
    more = pa.schema([(name, TYPES[kind]) for name, kind in added.items()])
    schema, waiting = pa.schema([*source, *more], _metadata(source)), iter(rows)
    with pq.ParquetWriter(path, schema) as writer:
        while batch := list(itertools.islice(waiting, BATCH_ROWS)):
            if is_parquet:
                own = pa.Table.from_batches([row.as_arrow for row, _ in batch]).columns
            else:
                own = [_column([row.cells.get(f.name) for row, _ in batch], f.type) for f in source]
            new = pa.Table.from_pylist([cells for _, cells in batch], more).columns
            writer.write_table(pa.Table.from_arrays(own + new, schema=schema))


def _cell(value: Any) -> object:
    try:
        return plain_cell(value.as_py())
    except OverflowError:  # Python's dates end with the year 9999.
        return value.cast(pa.string()).as_py()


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
