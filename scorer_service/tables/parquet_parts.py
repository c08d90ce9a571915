"""One Parquet file, or a folder of them as Spark writes it, as Arrow batches of one schema."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from scorer_service.errors import SetupError

BATCH_ROWS, BATCH_BYTES = 1024, 4 * 2**20
UNNAMED_INDEX = "__index_level_"
# These logs say which of a folder's files have been replaced.
TABLE_LOGS = ("_delta_log", ".hoodie")
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetParts:
    """Its schema also has the columns that are stored only in metadata, or in folders' names."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.files = _files_in(path) if path.is_dir() else [path]
        self._time_unit = "ns" if all(map(_fits_nanoseconds, self.files)) else "us"
        schemas, ranges = [], []
        for part in self.files:
            with open_part(part, self._time_unit) as file:
                schemas.append(file.schema_arrow)
                ranges.append(_range_index(file))
            if not schemas[-1].names or len(set(schemas[-1].names)) < len(schemas[-1]):
                raise SetupError(
                    f"{part} needs at least one column, and a name of its own for each"
                )
        self.features = _features(schemas[0])
        if any(_features(schema) != self.features for schema in schemas):
            raise SetupError(f"{path}: its files have different Hugging Face features; pass one")
        schema = self._unified(schemas)
        self.range_index = next(
            (name for name, ids in filter(None, ranges) if _says_more(name, ids)), None
        )
        if self.range_index in schema.names:
            self.range_index = None
        self.schema = _with_index(schema, self.range_index) if self.range_index else schema

    def batches(self) -> Iterator[Any]:
        for part in self.files:
            with open_part(part, self._time_unit) as file:
                partition, index, start = self._partition(part), _range_index(file), 0
                for batch in batches_of(file):
                    size = len(batch)
                    columns = {key: pa.repeat(value, size) for key, value in partition.items()}
                    if self.range_index and index:
                        columns[self.range_index] = pa.array(index[1][start : start + size])
                    columns |= zip(batch.schema.names, batch.columns, strict=True)
                    arrays = [columns.get(f.name, pa.nulls(size)) for f in self.schema]
                    yield pa.RecordBatch.from_arrays(arrays, schema=self.schema)
                    start += size

    def _unified(self, schemas: list[Any]) -> Any:
        try:
            schema = pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise SetupError(f"{self._path}: its files' columns differ: {error}") from None
        for place, field in enumerate(schema):
            if not all(field.name in other.names for other in schemas):
                schema = schema.set(place, field.with_nullable(True))
        for key in dict.fromkeys(key for part in self.files for key in self._partition(part)):
            if key not in schema.names:
                schema = schema.append(pa.field(key, pa.string()))
        return schema

    def _partition(self, part: Path) -> dict[str, str | None]:
        """A folder such as `month=03` holds a column's value for all the rows in it."""
        pairs = (
            name.split("=", 1) for name in part.relative_to(self._path).parts[:-1] if "=" in name
        )
        return {
            unquote(key): None if text == NO_PARTITION else unquote(text) for key, text in pairs
        }


@contextlib.contextmanager
def open_part(path: Path, int96_unit: str = "ns") -> Iterator[Any]:
    try:
        # By default Arrow reads whole row groups ahead, and one may be the whole file.
        with pq.ParquetFile(
            path, pre_buffer=False, buffer_size=2**16, coerce_int96_timestamp_unit=int96_unit
        ) as file:
            yield file
    except (pa.ArrowException, OSError, ValueError) as error:
        raise SetupError(f"{path} is not a Parquet file, or is damaged: {error}") from None


def batches_of(file: Any, columns: list[str] | None = None) -> Iterator[Any]:
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        fitting = BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        size = min(max(fitting, 1), BATCH_ROWS)
        yield from file.iter_batches(size, [number], columns, use_threads=False)


def _files_in(folder: Path) -> list[Path]:
    if log := next((name for name in TABLE_LOGS if (folder / name).exists()), None):
        raise SetupError(
            f"{folder} has a {log}, so its files may hold deleted rows. Export the table as Parquet"
        )
    files = [
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(map(_is_hidden, path.relative_to(folder).parts))
    ]
    if not files:
        raise SetupError(f"{folder} is a folder with no Parquet files")
    # Dask's part.2 comes before its part.10.
    return sorted(
        files, key=lambda path: (re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)), path)
    )


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "_")) and "=" not in name


def _fits_nanoseconds(path: Path) -> bool:
    """Spark's INT96 times wrap around in nanoseconds outside the years 1677 to 2262."""
    with open_part(path, "ns") as fine, open_part(path, "us") as wide:
        if not (
            times := [column.path for column in fine.schema if column.physical_type == "INT96"]
        ):
            return True
        pairs = zip(batches_of(fine, times), batches_of(wide, times), strict=True)
        return all(ns.cast(us.schema, safe=False).equals(us) for ns, us in pairs)


def _features(schema: Any) -> dict[str, Any]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return dict(described.get("info", described).get("features") or {})


def _range_index(file: Any) -> tuple[str, range] | None:
    """pandas stores evenly spaced ids as a range in the metadata, with no column."""
    for index in (file.schema_arrow.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == file.metadata.num_rows:  # Else another program has filtered the rows.
                return f"{UNNAMED_INDEX}0__" if index["name"] is None else str(index["name"]), ids
    return None


def _says_more(name: str, ids: range) -> bool:
    """Than the order of the rows does."""
    return not name.startswith(UNNAMED_INDEX) or ids != range(len(ids))


def _with_index(schema: Any, name: str) -> Any:
    """As a column, the index stays right when only some rows are written."""
    described = schema.pandas_metadata or {"columns": []}
    column = {
        "name": None if name.startswith(UNNAMED_INDEX) else name,
        "field_name": name,
        "pandas_type": "int64",
        "numpy_type": "int64",
        "metadata": None,
    }
    described |= {"index_columns": [name], "columns": [*described["columns"], column]}
    metadata = (schema.metadata or {}) | {b"pandas": json.dumps(described).encode()}
    return schema.append(pa.field(name, pa.int64())).with_metadata(metadata)
