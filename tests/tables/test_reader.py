import datetime
import json
import zipfile

import openpyxl
import pytest

from scorer_service.errors import SetupError
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions, state_of

CLEAN = 'id,Text\n00123,"Café, then; home"\n-5,"two\nlines"\n'
EXPECTED = [("00123", "Café, then; home"), ("-5", "two\nlines")]


def read(path, known=("text",), **options):
    table = open_table(path, ReadOptions(**options), known)
    return [(row.cells["id"], state_of(row.cells, table.column("text"))) for row in table.rows()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("pasted.csv", CLEAN.replace("é, ", "e\u0301,\xa0")),
        ("mark.csv", "\ufeff" + CLEAN),
        ("windows.CSV", CLEAN.replace("\n", "\r\n")),
        ("semicolons.csv", 'id;Text\n00123;"Café, then; home"\n-5;"two\nlines"'),
        ("tabs.tsv", 'id\tText\n00123\tCafé, then; home\n-5\t"two\nlines"\n'),
        ("empty-rows.csv", '\n,\nid,Text\n\n00123,"Café, then; home"\n , \n-5,"two\nlines"\n,\n'),
        ("title.csv", "Messages, March\n\n" + CLEAN),
        ("padded-title.csv", "Messages,\n" + CLEAN),
        ("trailing.csv", 'id,Text\n00123,"Café, then; home",\n-5,"two\nlines",\n'),
        ("excel-hint.csv", "sep=,\n" + CLEAN),
        ("spare-columns.csv", 'id, Text ,,\n00123,"Café, then; home",,\n-5,"two\nlines",,\n'),
        (
            "rows.jsonl",
            '\ufeff{"id": "00123", "Text": "Café, then; home"}\r\n\r\n'
            '{"Text": "two\\nlines", "id": "-5"}',
        ),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read(tmp_path / name) == EXPECTED


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_not_guessed(tmp_path, encoding):
    path = tmp_path / "rows.csv"
    path.write_bytes(CLEAN.encode(encoding))
    with pytest.raises(SetupError, match="--encoding"):
        read(path)
    assert read(path, encoding=encoding) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "known", "words"),
    [
        ("a.csv", "", (), "is empty"),
        ("a.csv", "id,body\n1,x\n", ("text",), "no column 'text'; it has 'id', 'body'"),
        ("a.csv", "id,text\n1,hello, world\n", ("text",), "line 2 has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,x\n', ("text",), "quoting from line 2"),
        ("a.csv", "id,text,text\n1,x,y\n", ("text",), r"any of the columns .'text \(column 2\)'"),
        ("a.csv", "id,Text,TEXT\n1,x,y\n", ("text",), "could be any of"),
        ("a.csv", "Messages\nid;text\n1;x\n", (), "title"),
        ("a.csv", "Messages,\nid,text\n1,x\n", (), "title"),
        ("a.csv", "id,body,kind\n1,a,mail\n2,b,text\n3,c,mail\n", ("text",), "line 1 looks like"),
        ("a.csv", "text;Name, first\nhi;A, B\n", (), "--delimiter"),
        ("a.csv", "id,text,note\n1,hi,\n2,hello, world,\n", ("text",), "line 3 has 4 cells"),
        ("a.tsv", 'id\ttext\n1\t"Great\n2\tit is 5"\n', ("text",), "--no-quotes"),
        ("a.csv", "i\0d\0,\0t\0\n\0", (), "--encoding"),
        ("a.jsonl", "\n", (), "is empty"),
        ("a.jsonl", '{"id": 1}\n[1]\n', (), "line 2 is not a JSON object"),
        ("a.xlsx", "id,text\n", (), "not an xlsx"),
        ("a.xls", "", (), "save it as"),
    ],
)
def test_an_ambiguous_file_gets_a_message_with_the_cause(tmp_path, name, content, known, words):
    (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match=words):
        read(tmp_path / name, known)


def test_a_workbook_with_a_title_zero_padding_and_a_second_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Messages"], [], ["id", "Text"], [123, "Café, then; home"], ["-5", "two\nlines"]):
        workbook.active.append(row)
    workbook.active["A4"].number_format = "00000"
    notes = workbook.create_sheet("Notes")
    workbook.save(tmp_path / "rows.xlsx")
    assert read(tmp_path / "rows.xlsx") == EXPECTED

    notes.append(["text"])
    workbook.save(tmp_path / "rows.xlsx")
    with pytest.raises(SetupError, match="--sheet"):
        read(tmp_path / "rows.xlsx")
    assert read(tmp_path / "rows.xlsx", sheet="Sheet") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "options", "text"),
    [
        ("a.csv", "Export,March\nid,text\n1,hi\n", {"header_line": 2}, "hi"),
        ("a.csv", "id;text;Sum (EUR, net, all, Q1)\n1;hi;2\n", {}, "hi"),
        ("a.tsv", 'id\ttext\n1\t"Great" product\n', {"quotes": False}, '"Great" product'),
        ("a.tsv", 'id\ttext\n1\t"a\nb\tc"\n', {"quotes": True}, "a\nb\tc"),
        ("a.csv", "id,text\n1,#N/A\n", {}, None),
    ],
)
def test_what_settles_a_doubt(tmp_path, name, content, options, text):
    (tmp_path / name).write_text(content)
    assert read(tmp_path / name, (), **options) == [("1", text)]


def test_a_workbooks_cells_read_as_they_were_typed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["day", "share", "text"])
    workbook.active.append([datetime.date(2026, 3, 1), 0.15, "a_x000D_\nb"])
    workbook.active["B2"].number_format = "0%"
    hidden = workbook.create_sheet()
    hidden.append(["lookup"])
    hidden.sheet_state = "hidden"
    workbook.save(tmp_path / "rows.xlsx")
    [row] = open_table(tmp_path / "rows.xlsx", ReadOptions()).rows()
    assert state_of(row.cells, None) == {"day": "2026-03-01", "share": "15%", "text": "a\nb"}

    with (
        zipfile.ZipFile(tmp_path / "rows.xlsx") as whole,
        zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as cut,
    ):
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: -150 if "sheet1" in name else None])
    with pytest.raises(SetupError, match="damaged"):
        read(tmp_path / "cut.xlsx")


def cells_of(path, content, known=(), **options):
    path.write_text(content)
    table = open_table(path, ReadOptions(**options), known)
    return [list(row.cells.values()) for row in table.rows()]


@pytest.mark.parametrize(
    ("name", "content", "first"),
    [
        ("a.txt", "Late, again\nBroken, too\n", ["Late, again"]),
        ("a.csv", "Late\nBroken, too\n", ["Late"]),
        ("a.csv", "1,Late\n2,Broken\n", ["1", "Late"]),
        ("a.csv", "T-1;Late\nT-22;Broken\n", ["T-1", "Late"]),
        ("a.csv", "The bus is late,bus\nMy door is broken,home\n", ["The bus is late", "bus"]),
        ("a.tsv", "Late\tbad\nBroken\tbad\n", ["Late", "bad"]),
        ("a.csv", "al@example.com,Late\nbo@example.com,Broken\n", ["al@example.com", "Late"]),
    ],
)
def test_a_file_with_no_header_never_loses_its_first_row(tmp_path, name, content, first):
    with pytest.raises(SetupError, match=r"--no-header|--delimiter"):
        cells_of(tmp_path / name, content)
    rows = cells_of(tmp_path / name, content, no_header=True)
    assert (len(rows), rows[0]) == (2, first)


def test_a_label_is_not_taken_for_the_title_of_its_column(tmp_path):
    with pytest.raises(SetupError, match="--no-header"):
        cells_of(tmp_path / "a.csv", "Win,spam\nHi,ham\nBuy,spam\n", ["spam"])


@pytest.mark.parametrize(
    ("content", "options", "rows"),
    [
        ("sep=;\nid;text\n1;a, b\n", {}, [["1", "a, b"]]),
        ('"sep=^"\r\nid^text\r\n1^a\r\n', {}, [["1", "a"]]),
        ('id, text\n1, "a, b"\n2, "c\nd"\n', {}, [["1", "a, b"], ["2", "c\nd"]]),
        ('id,text\n1,a\n2, "b"\n', {}, [["1", "a"], ["2", "b"]]),
        ('id,text\n1, a\n2, "b" is it\n', {}, [["1", " a"], ["2", ' "b" is it']]),
        ("id,text,x,x\n1,a,b,c\n", {}, [["1", "a", "b", "c"]]),
        ('id,text\nId,Why?\n"{""a"":1}",b\n1,a\n', {"skip_rows": 2}, [["1", "a"]]),
        ("id,What went wrong today?\n1,The bus was late\n", {}, [["1", "The bus was late"]]),
        ('text\na\n\n \nb\n""\n\n\n', {}, [["a"], [None], [None], ["b"], [None]]),
    ],
)
def test_exports_of_other_programs(tmp_path, content, options, rows):
    assert cells_of(tmp_path / "a.csv", content, **options) == rows


def test_excels_unicode_text_gets_the_right_hint_first(tmp_path):
    (tmp_path / "a.txt").write_text(CLEAN.replace(",", "\t"), "utf-16")
    with pytest.raises(SetupError, match=r"utf-16.*cp1252"):
        read(tmp_path / "a.txt")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_read_row_by_row(tmp_path, indent):
    rows = [{"id": n, "text": 'a "],{\n' * n} for n in (1, 30_000, *range(2, 300))]
    (path := tmp_path / "a.json").write_text("\ufeff" + json.dumps(rows, indent=indent))
    found = list(open_table(path, ReadOptions()).rows())
    assert [(row.line, row.cells) for row in found] == list(enumerate(rows, 1))
    assert [json.loads(line) for row in found for line in row.as_json.splitlines()] == rows


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[]", "is empty"),
        ('[{"a": 1}, "b"]', "row 2 of the array is not a JSON object"),
        ('[{"a": 1}, {"a": ', "row 2 of the array is not one whole"),
        ('[{"a": 1},]', "remove the comma"),
        ('[{"a": 1}', "closing ] is missing"),
        ('[{"a": 1}]\n[{"a": 2}]', "goes on after"),
        ('{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
    ],
)
def test_json_that_is_not_rows_is_refused(tmp_path, content, words):
    with pytest.raises(SetupError, match=words):
        cells_of(tmp_path / "a.json", content)


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        (r'"It says \"paid\" here"', 'It says "paid" here'),
        (r'"A 5\", not 6"', 'A 5", not 6'),
        (r'"In C:\\a\\' + "\n" + r'\"b\""', 'In C:\\a\\\n"b"'),
        (r'"C:\a\"', "C:\\a\\"),
        (r'"{""a"": ""\""b\""""}"', r'{"a": "\"b\""}'),
    ],
)
def test_quotes_are_escaped_by_backslashes_only_where_doubling_does_not_fit(tmp_path, typed, text):
    content = "id,text\n" + "0,fine\n" * 30 + f"1,{typed}\n" + r"2,\\host\new"
    assert cells_of(tmp_path / "a.csv", content, ["text"])[30:] == [
        ["1", text],
        ["2", r"\\host\new"],
    ]


@pytest.mark.parametrize("form", ["%s", "[%s]"])
def test_a_number_too_long_for_python_keeps_its_digits(tmp_path, form):
    assert cells_of(tmp_path / "a.json", form % f'{{"n": {"9" * 5000}}}') == [["9" * 5000]]


def test_the_only_sheet_with_the_named_column_is_read(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported in March"])
    for title, rows in {"Data": [["id", "Text"], ["1", "hi"]], "Sums": [["id"], [3]]}.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save(path := tmp_path / "a.xlsx")
    assert read(path) == [("1", "hi")]
    assert "'Data'" in open_table(path, ReadOptions(), ["text"]).notes([])[0]
    for known in (), ["id"], ["body"]:
        with pytest.raises(SetupError, match="--sheet"):
            read(path, known)
