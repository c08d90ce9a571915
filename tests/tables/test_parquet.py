import datetime
import json
import random
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.api.rows.unlabelled import read_unlabelled
from scorer_service.errors import SetupError
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions, cell_text, problem_of, state_of
from scorer_service.tables.writer import write_table
from tests.bodies import NOUL, choice


def save(path, columns, features=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=metadata), path, **options)
    return path


def cells(path):
    return [row.cells for row in open_table(path, ReadOptions()).rows()]


def copied(path, name, rows=slice(None)):
    table = open_table(path, ReadOptions())
    kept = [(row, {"n": 1}) for row in table.rows()][rows]
    write_table(out := path.with_name(name), kept, table, {"n": int})
    return out


@pytest.mark.parametrize("in_lists", [False, True])
def test_hugging_faces_numbers_mean_its_class_names(tmp_path, in_lists):
    def labels(question):
        (tmp_path / "q.json").write_text(json.dumps({"q": question}))
        rows, _ = read_labelled(path, tmp_path / "q.json", "text", ReadOptions())
        return [row.examples[0].label for row in rows]

    numbers, feature = [0, 1, -1, 7], {"_type": "ClassLabel", "names": ["late", "punctual"]}
    if in_lists:
        numbers, feature = [[0], [1], [], [7]], {"_type": "List", "feature": feature}
    path = save(
        tmp_path / "a.parquet", {"text": list("abcd"), "label": numbers}, {"label": feature}
    )
    assert labels(choice("punctual", "late")) == [1, 0]
    with pytest.raises(SetupError, match=r"neither yes.*\['late', 'punctual'\]"):
        labels(NOUL)
    assert cells(copied(path, "b.parquet"))[0]["label"] == (["late"] if in_lists else "late")


def test_sparks_far_dates_and_impalas_nanoseconds_are_kept(tmp_path):
    days = [datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]
    spark = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    path = save(tmp_path / "a.parquet", {"to": days}, **spark)
    assert [row["to"] for row in cells(path)] == ["9999-12-31 00:00:00", "0001-01-01 00:00:00"]
    assert pq.read_table(copied(path, "b.parquet"))["to"].to_pylist() == days
    in_map = pa.array([[("k", days[0])]], pa.map_(pa.string(), pa.timestamp("us")))
    assert cells(save(path, {"to": in_map}, **spark)) == [{"to": [["k", "9999-12-31 00:00:00"]]}]
    save(path, {"at": pa.array([123456789], pa.timestamp("ns"))}, **spark)
    assert cells(path) == [{"at": "1970-01-01 00:00:00.123456789"}]


@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(501, 504, name="ticket"), pd.RangeIndex(501, 504), pd.Index([501, 9, 503])],
)
def test_a_pandas_index_is_copied_but_is_not_the_text(tmp_path, index):
    pd.DataFrame({"text": list("abc")}, index).to_parquet(path := tmp_path / "a.parquet")
    assert state_of(cells(path)[0], None) == "a"
    title = index.name or "__index_level_0__"
    assert copied(path, "b.csv").read_text().splitlines()[:2] == [f"text,{title},n", "a,501,1"]
    assert cells(copied(path, "b.jsonl"))[2][title] == 503
    some = pd.read_parquet(copied(path, "b.parquet", slice(0, 3, 2)))
    assert (list(some.index), some.index.name, list(some)) == (
        [501, 503],
        index.name,
        ["text", "n"],
    )


def test_a_pandas_month_is_no_count_of_months(tmp_path):
    pd.DataFrame({"month": [pd.Period("2026-03")]}).to_parquet(path := tmp_path / "a.parquet")
    assert cells(path) == [{"month": "2026-03"}]
    assert cells(copied(path, "b.parquet")) == [{"month": "2026-03", "n": 1}]


def test_the_default_index_adds_no_column(tmp_path):
    pd.DataFrame({"text": ["a"]}).to_parquet(path := tmp_path / "a.parquet")
    assert copied(path, "b.csv").read_text().split() == ["text,n", "a,1"]


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (Decimal(0), pa.decimal128(38, 18), "0"),
        (Decimal(100), pa.decimal128(38, 18), "100"),
        (Decimal("0.00000012"), pa.decimal128(38, 18), "0.00000012"),
        (Decimal("12.5"), pa.decimal128(9, 2), "12.50"),
        (19.99, pa.float32(), "19.99"),
        (float("-inf"), pa.float64(), "-Infinity"),
        ([{"a": 0.1}], pa.list_(pa.struct({"a": pa.float32()})), '[{"a": 0.1}]'),
        (0, pa.timestamp("ms", "Z"), "1970-01-01 00:00:00+00:00"),
        (0, pa.timestamp("ms", "+0530"), "1970-01-01 05:30:00+05:30"),
        ([0], pa.list_(pa.timestamp("ms", "No/Where")), '["1970-01-01 00:00:00+00:00"]'),
        ([3_000_000], pa.list_(pa.date32()), '["10183-09-21"]'),
    ],
)
def test_values_read_as_people_write_them(tmp_path, value, kind, text):
    path = save(tmp_path / "a.parquet", {"x": pa.array([value], kind)})
    assert cell_text(cells(path)[0]["x"]) == text
    assert pq.read_table(copied(path, "b.parquet"))["x"].equals(pq.read_table(path)["x"])


@pytest.mark.parametrize("out", ["b.csv", "b.xlsx", "b.jsonl", "b.parquet"])
def test_an_odd_cell_costs_only_its_row(tmp_path, out):
    texts = pa.array([b"caf\xe9", b"b", b"c"]).view(pa.string())
    path = save(
        tmp_path / "a.parquet", {"text": texts, "to": pa.array([0, 2**62, 0], pa.timestamp("us"))}
    )
    assert [state_of(row, "text") for row in cells(path)] == [None, "b", "c"]
    assert [bool(problem_of(row, None)) for row in cells(path)] == [True, True, False]
    rows = open_table(copied(path, out), ReadOptions(), ["text"]).rows()
    assert [row.cells["text"] for row in rows] == ["caf\\xe9", "b", "c"]


def test_a_folder_is_read_in_order_with_its_partitions(tmp_path):
    folder = tmp_path / "export"
    save(folder / "month=03/part.10.parquet", {"text": ["b"], "sum": [1.5]})
    save(folder / "month=03/part.2.parquet", {"text": ["a"], "sum": [1]})
    save(folder / "month=__HIVE_DEFAULT_PARTITION__/part.0.parquet", {"text": ["c"]})
    for name in ("_SUCCESS", ".part.crc"):
        (folder / name).touch()
    assert copied(folder, "b.csv").read_text().split() == [
        "text,sum,month,n",
        "a,1.0,03,1",
        "b,1.5,03,1",
        "c,,,1",
    ]
    assert pq.read_table(copied(folder, "b.parquet"))["month"].to_pylist() == ["03", "03", None]
    save(folder / "other.parquet", {"text": [1]})
    with pytest.raises(SetupError, match="columns differ"):
        cells(folder)
    (folder / "_delta_log").mkdir()
    with pytest.raises(SetupError, match="deleted rows"):
        cells(folder)


@pytest.mark.parametrize("group_rows", [100, 1000])
def test_memory_does_not_grow_with_the_file_or_its_row_groups(tmp_path, group_rows):
    chance = random.Random(0)
    texts = [chance.randbytes(32_000).hex() for _ in range(1000)]  # 64 MB
    how = {"row_group_size": group_rows, "write_batch_size": 8, "compression": "none"}
    path, before = save(tmp_path / "a.parquet", {"text": texts}, **how), pa.total_allocated_bytes()
    table, held = open_table(path, ReadOptions()), []

    def rows():
        for row in table.rows():
            held.append(pa.total_allocated_bytes() - before)
            yield row, {"n": 1}

    write_table(tmp_path / "b.parquet", rows(), table, {"n": int})
    kept, _ = read_unlabelled(path, {"q": NOUL}, "text", ReadOptions(), most=30)
    assert (len(held), len(kept)) == (1000, 30)
    assert max(*held, pa.total_allocated_bytes() - before) < 32 * 2**20
