import datetime
import random

import pytest

from scorer_service.errors import SetupError
from scorer_service.tables import workbook
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions, cell_text, problem_of, state_of
from tests.tables.workbooks import save

ROWS = [["id", "text"], [1, "Late again"], [2, "It broke"]]
SCHEMAS, STRICT = "http://schemas.openxmlformats.org/", "http://purl.oclc.org/ooxml/"


def read(path, known=("text",), **options):
    table = open_table(path, ReadOptions(**options), known)
    return [list(map(cell_text, row.cells.values())) for row in table.rows()]


@pytest.mark.parametrize(
    "replace",
    [
        [
            (f"{SCHEMAS}spreadsheetml/2006/main", f"{STRICT}spreadsheetml/main"),
            (f"{SCHEMAS}officeDocument/2006/rel", f"{STRICT}officeDocument/rel"),
        ],
        [("<fill><patternFill /></fill>", "<fill/>")],
        [("<v>1</v>", "<v>1.0</v>")],
        [(f' r="{cell}"', "") for cell in ("1", "2", "3", "A1", "B1", "A2", "B2", "A3", "B3")],
    ],
    ids=["strict", "empty fill", "whole floats", "no references"],
)
def test_other_programs_workbooks(tmp_path, replace):
    assert read(save(tmp_path / "a.xlsx", ROWS, replace)) == [
        ["1", "Late again"],
        ["2", "It broke"],
    ]


def test_cells_keep_their_digits_characters_and_places(tmp_path):
    texts = ["_xD83D__xDE00_", "file_x005F_x0041_name", "#N/A"]
    rows = [[], [None, "text", *"abcd"], [None, *texts, 77, datetime.datetime(2026, 3, 1)]]
    path = save(tmp_path / "a.xlsx", rows, [("<v>77</v>", "<v>12345678901234567891</v>")])
    assert read(path) == [
        ["", "😀", "file_x0041_name", "#N/A", "12345678901234567891", "2026-03-01 00:00:00"]
    ]


def test_half_an_emoji_does_not_cost_the_file(tmp_path):
    first, second = read(save(tmp_path / "a.xlsx", [["text"], ["Cut _xD83D_"], ["Fine"]]))
    assert (first[0].encode()[:4], second) == (b"Cut ", ["Fine"])


@pytest.mark.parametrize("stored", ["<v />", "", "<v>0</v>"])
def test_formulas_with_no_stored_value_are_named_and_keep_their_rows(tmp_path, stored):
    rows = [["text", "sum"], ["Late", "=1+1"], ["=A2", "=B2"]]
    table = open_table(
        save(tmp_path / "a.xlsx", rows, [("<v />", stored)]), ReadOptions(), ["text"]
    )
    first, second = (row.cells for row in table.rows())
    assert "no stored value: B2, A3, B3" in table.notes([])[0]
    assert (state_of(first, "text"), state_of(first, None), first["sum"]) == ("Late", None, "=1+1")
    assert problem_of(second, "text").startswith("A3 is a formula with no stored value")


def test_a_formula_that_gave_an_empty_text_or_zero_is_calculated(tmp_path):
    replace = [
        ('"B2"><f>X</f><v />', '"B2" t="str"><f>X</f><v></v>'),
        ("<f>Y</f><v />", "<f>Y</f><v>0</v>"),
    ]
    path = save(tmp_path / "a.xlsx", [["text", "a", "b"], ["Late", "=X", "=Y"]], replace)
    assert read(path) == [["Late", "", "0"]]
    assert not open_table(path, ReadOptions(), ["text"]).notes([])


def test_a_merged_cell_holds_for_its_rows_but_repeats_no_title_header_or_row(tmp_path):
    rows = [["Export"], ["text", "team"], [], ["a", "billing"], ["b"], ["c", "sales"], [], ["d"]]
    merge = ["A1:B1", "A2:A3", "B2:B3", "B4:B5", "A6:A7", "B6:B7"]
    path = save(tmp_path / "a.xlsx", rows, merge=merge)
    assert read(path) == [["a", "billing"], ["b", "billing"], ["c", "sales"], ["d", ""]]


def test_a_style_in_a_far_cell_does_not_widen_the_sheet(tmp_path):
    path = save(tmp_path / "a.xlsx", ROWS, formats=[("XFD2", "0%"), ("XFD1048576", "0%")])
    assert [record.width for record in workbook.read_sheet(path, None).records()] == [2, 2, 2]


def test_a_workbook_too_large_for_memory_is_refused(tmp_path, monkeypatch):
    with pytest.raises(SetupError, match=r"too large.*A1:XFD999999.*as CSV"):
        read(save(tmp_path / "a.xlsx", ROWS, [('r="B3"', 'r="XFD999999"')]))
    monkeypatch.setattr(workbook, "MAX_XML_BYTES", 2**20)
    with pytest.raises(SetupError, match="unpacks to over 1 MiB"):
        read(save(tmp_path / "a.xlsx", ROWS, [("It broke", "x" * 2**20)]))


def test_damage_ends_in_a_message(tmp_path):
    path, chance = tmp_path / "a.xlsx", random.Random(1)
    whole, refused = save(path, ROWS).read_bytes(), 0
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        path.write_bytes(damaged)
        try:
            assert read(path) == [["1", "Late again"], ["2", "It broke"]]
        except SetupError:
            refused += 1
    assert refused
