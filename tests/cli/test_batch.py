import asyncio
import contextlib
import csv
import dataclasses
import datetime
import hashlib
import json
import math
import signal
import sqlite3
import time
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions
from tests.bodies import TICKET
from tests.processes import invoke, started
from tests.servers import KEY, MODEL, ScriptedEngine, altered, eventually, running
from tests.tables.workbooks import save

QUESTIONS = {"late": {"type": "noul", "instructions": "Is it late?"}}
CLEAN = "id,Text\n00123,The bus is late\n-5,café\n"


@pytest.fixture
def batch(tmp_path, scripted):
    """Labels a file against the scripted server, and returns the result and the rows written."""
    scripted.engine.scores = lambda prompt: [math.log(0.8), math.log(0.2), -99][
        : len(prompt.labels)
    ]

    def run(content, *options, name="in.csv", out="out.csv", questions=QUESTIONS, **settings):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (tmp_path / "q.json").write_text(json.dumps(questions))
        files = tmp_path / name, "--questions", tmp_path / "q.json", "--out", tmp_path / out
        server = {"target": scripted.target, "api_key": KEY}
        return invoke(tmp_path, "batch", *files, *options, **server | settings)

    return run


def rows_of(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def test_cells_stay_as_typed_and_each_kind_gets_its_columns(batch, tmp_path):
    result = batch(CLEAN, "--column", "text", "--review-below", 0.65, questions=TICKET["questions"])
    header, first, second = rows_of(tmp_path / "out.csv")
    assert dict(zip(header, first, strict=True)) == {
        "id": "00123",
        "Text": "The bus is late",
        "team_answer": "billing",
        "team_confidence": "0.7",
        "refund_answer": "yes",
        "refund_confidence": "0.6",
        "mood_answer": "calm",
        "mood_confidence": "0.7",
        "mood_score": "0.2",
        "needs_review": "true",
        "scorer_error": "",
    }
    assert second[:2] == ["-5", "café"]
    assert "2 labelled, 0 with an error, 2 to review" in result.stdout
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv", "q.json"]


@pytest.mark.parametrize(
    ("content", "delimiter", "options"),
    [
        (CLEAN.replace(",", ";"), ";", []),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), ",", []),
        ("Export of March\n\n" + CLEAN.replace("\n", "\n,\n"), ",", []),
        (CLEAN.encode("cp1252"), ",", ["--encoding", "cp1252"]),
    ],
)
def test_files_as_people_save_them(batch, tmp_path, scripted, content, delimiter, options):
    batch(CLEAN, "--column", "text", out="clean.csv")
    batch(content, "--column", "text", *options)
    assert rows_of(tmp_path / "out.csv", delimiter) == rows_of(tmp_path / "clean.csv")
    assert set(scripted.engine.prompts[2:]) == set(scripted.engine.prompts[:2])


def test_without_a_column_the_row_is_the_state(batch, scripted, tokenizer):
    batch("id,Text\n007,Hi\n")
    assert '{"id": "007", "Text": "Hi"}' in tokenizer.decode(scripted.engine.prompts[0].token_ids)


def test_blank_and_long_texts_get_an_error_and_no_label(batch, tmp_path):
    content = f"id,text\n1, \n2,{'word ' * 9000}\n3,{'x' * 2**21}\n4,fine\n"
    result = batch(content, "--column", "text", "--review-below", 0.5, out="out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [(row["late_answer"], row["needs_review"]) for row in rows] == [(None, True)] * 3 + [
        ("yes", False)
    ]
    for row, words in zip(rows, ["blank", "8192", "2097152 bytes"], strict=False):
        assert words in row["scorer_error"]
    assert "1 labelled, 3 with an error" in result.stdout


def test_formulas_are_written_as_text(batch, tmp_path):
    formulas, plain = (
        ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1"],
        ["-5", "+1.5e3", "-", "-1,5", "a=b"],
    )
    content = "".join(json.dumps({"=title": text}) + "\n" for text in formulas + plain)
    batch(content, name="in.jsonl")
    cells = [row[0] for row in rows_of(tmp_path / "out.csv")]
    assert cells == [f"'{text}" for text in ["=title", *formulas]] + plain
    batch(content, name="in.jsonl", out="out.xlsx")
    column = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in column] == [
        (t, "s") for t in ["=title", *formulas, *plain]
    ]


def test_json_lines_stay_as_typed_and_any_character_fits_a_workbook(batch, tmp_path):
    line = '{"sum":1.10,"id":12345678901234567890.5,"text":"a\\uffff\\u0001b"}'
    batch(line, "--column", "text", name="in.jsonl", out="out.jsonl")
    written = (tmp_path / "out.jsonl").read_text()
    assert (written.startswith(line[:-1]), json.loads(written)["late_answer"]) == (True, "yes")
    batch(line, "--column", "text", name="in.jsonl", out="out.xlsx")
    [row] = open_table(tmp_path / "out.xlsx", ReadOptions()).rows()
    assert row.cells["text"] == "a\uffff\x01b"


def test_only_rows_that_the_scorer_failed_on_are_tried_again(batch, start, tmp_path):
    service = start()
    service.engine.scores = lambda prompt: [math.nan if len(prompt.token_ids) > 400 else -1, -2]
    content = f"text\nshort\n{'word ' * 400}\n"
    assert "The first error is on line 3" in batch(content, target=service.target).stdout
    (tmp_path / "out.csv").unlink()
    service.engine.reset()
    assert "2 labelled" in batch(content, target=service.target).stdout
    assert len(service.engine.prompts) == 1
    assert not (tmp_path / "out.csv.progress").exists()


def test_a_run_that_labels_nothing_fails_and_a_wrong_key_is_named(batch):
    assert "check SCORER_API_KEY" in batch(CLEAN, api_key="wrong").stderr
    assert batch("id,text\n1,\n", "--column", "text").exit_code == 1


def test_a_workbook_keeps_its_types(batch, tmp_path):
    workbook, row = openpyxl.Workbook(), ("00123", 4.5, datetime.datetime(2026, 3, 1), True, "Hi")
    for cells in (["id", "sum", "day", "paid", "text"], row):
        workbook.active.append(cells)
    workbook.save(tmp_path / "in.xlsx")
    batch(None, "--column", "text", name="in.xlsx", out="out.xlsx")
    assert list(openpyxl.load_workbook(tmp_path / "out.xlsx").active.values)[1] == (
        *row,
        "yes",
        0.6,
        None,
    )


@pytest.mark.parametrize(
    ("content", "out", "words"),
    [
        (CLEAN, "in.csv", "is the input"),
        (CLEAN, "mine.csv", "exists already"),
        (CLEAN, "text.csv", "not a database"),
        (CLEAN, "base.csv", "some other file"),
        (CLEAN, "out.xls", "must end in"),
        ("text,Late_Answer\na,b\n", "out.csv", "rename it"),
        (f"text\n{'x' * 40_000}\n", "out.xlsx", "does not fit a workbook"),
        ('text\nfine\n"open', "out.csv", "line 3"),
    ],
    ids=range(8),
)
def test_a_refusal_scores_nothing_and_harms_no_file(batch, tmp_path, scripted, content, out, words):
    for name in ("mine.csv", "text.csv.progress"):
        (tmp_path / name).write_text("mine")
    with sqlite3.connect(tmp_path / "base.csv.progress") as database:
        database.execute("CREATE TABLE mine (x)")
    (tmp_path / "in.csv").write_text(content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = batch(None, "--column", "text", out=out)
    assert (result.exit_code, words in result.stderr) == (1, True), result.stderr
    assert {p: p.read_bytes() for p in tmp_path.iterdir() if p.name != "q.json"} == before
    assert not scripted.engine.prompts


def test_it_waits_out_a_full_queue(batch, start, tmp_path):
    service = start(queue_tokens=100)
    service.engine.delay_s = 0.1
    assert "6 labelled" in batch("text\n" + "Hello\n" * 6, target=service.target).stdout


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes_without_rescoring(batch, start, tmp_path, tokenizer, stop):
    service, content = start(), "text\n" + "".join(f"row{n}.\n" for n in range(100))
    (tmp_path / "in.csv").write_text(content)
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    answered = []

    score = service.engine.score

    async def answer_forty(prompts, *arguments):
        if len(answered) == 40:
            await asyncio.Event().wait()
        answered.extend(prompts)
        return await score(prompts, *arguments)

    service.engine.score = answer_forty
    arguments = "batch", "in.csv", "--questions", "q.json", "--out", "out.csv"
    with started(tmp_path, *arguments, target=service.target, api_key=KEY) as first:
        eventually(lambda: service.metric("scorer_answers_total") == 40, 60)
        time.sleep(1)
        assert "another run" in batch(None, target=service.target).stderr
        first.process.send_signal(stop)
        assert first.process.wait(30)
    assert not (tmp_path / "out.csv").exists()
    assert ("40 of 100 rows are saved" in first.output) == (stop == signal.SIGINT)

    service.engine.reset()
    service.engine.score = score
    assert "--column) that differ" in batch(content + "more\n", target=service.target).stderr
    assert "100 labelled" in batch(content, target=service.target).stdout
    assert len(service.engine.prompts) == 60
    assert not set(answered) & set(service.engine.prompts)
    assert [row[0] for row in rows_of(tmp_path / "out.csv")] == content.split()


@contextlib.contextmanager
def serving_weights(model, digest):
    engine = ScriptedEngine()
    with running(
        dataclasses.replace(altered(model, engine=engine), engine_digest=digest)
    ) as served:
        yield served.target, engine


@pytest.mark.parametrize("insists", [False, True])
def test_it_resumes_on_other_weights_of_the_same_name_only_if_told(batch, model, tmp_path, insists):
    content = f"text\nshort\n{'word ' * 400}\n"
    with (
        serving_weights(model, "a") as (first, engine),
        serving_weights(model, "b") as (other, other_engine),
    ):
        engine.scores = lambda prompt: [math.nan if len(prompt.token_ids) > 400 else -1, -2]
        batch(content, target=first)
        (tmp_path / "out.csv").unlink()
        for options in [], ["--keep-unverified"]:
            assert "weights or settings that differ" in batch(None, *options, target=other).stderr
        engine.reset()
        options, target = (["--keep-other-model"], other) if insists else ([], first)
        assert "2 labelled" in batch(None, *options, target=target).stdout
        assert len(engine.prompts + other_engine.prompts) == 1


def save_progress_without_a_fingerprint(path, states, model_id):
    """The first release's layout, with line 2 answered."""
    digest = hashlib.sha256("".join(map(json.dumps, states)).encode()).hexdigest()
    job = {
        "texts (the rows, or --column)": digest,
        "questions": json.dumps(QUESTIONS),
        "model settings": json.dumps([[model_id, "plain", 1, []]]),
    }
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("""
            PRAGMA application_id = 0x53434231;
            PRAGMA journal_mode = WAL;
            CREATE TABLE job (what TEXT PRIMARY KEY, identity TEXT);
            CREATE TABLE results (line INTEGER PRIMARY KEY, cells TEXT, final INT);
            INSERT INTO results VALUES (2, '{"late_answer": "no", "late_confidence": 0.1}', 1);
        """)
        database.executemany("INSERT INTO job VALUES (?, ?)", job.items())


@pytest.mark.parametrize(
    ("name", "states", "answers"),
    [
        ("in.csv", [[2, "a"], [4, "b"]], ["no", "", "yes"]),
        (
            "in.xlsx",
            [[2, {"n": "1.0", "text": "a"}], [3, {"n": "15%", "text": "b"}]],
            ["no", "yes"],
        ),
    ],
)
def test_answers_saved_without_a_fingerprint_are_kept(
    batch, tmp_path, scripted, model, name, states, answers
):
    (tmp_path / "in.csv").write_text("text\na\n\nb\n")
    rows = [["n", "text"], [1, "a"], [0.15, "b"]]
    save(tmp_path / "in.xlsx", rows, [("<v>1</v>", "<v>1.0</v>")], formats=[("A3", "0%")])
    save_progress_without_a_fingerprint(tmp_path / "out.csv.progress", states, model.id)
    refused = batch(None, name=name)
    assert (refused.exit_code, "Pass --keep-unverified" in refused.stderr) == (1, True)
    assert "cannot be verified" in batch(None, "--keep-unverified", name=name).stdout
    assert [row[-3] for row in rows_of(tmp_path / "out.csv")[1:]] == answers
    assert len(scripted.engine.prompts) == 1


def test_answers_known_to_be_another_models_are_not_mixed_in(batch, tmp_path):
    save_progress_without_a_fingerprint(tmp_path / "out.csv.progress", [[2, "a"], [3, "b"]], "x")
    assert "another model, x" in batch("text\na\nb\n", "--keep-unverified").stderr
    assert (tmp_path / "out.csv.progress").exists()


def test_with_no_header_every_line_is_a_row(batch, tmp_path):
    assert "--no-header" in batch("Late, again\n\nBroken\n", name="in.txt").stderr
    result = batch(None, "--no-header", "--column", 1, name="in.txt")
    assert "2 labelled, 1 with an error" in result.stdout
    assert [row[0] for row in rows_of(tmp_path / "out.csv")[1:]] == ["Late, again", "", "Broken"]


@pytest.mark.parametrize("out", ["out.csv", "out.xlsx", "out.jsonl"])
def test_a_bad_value_costs_only_its_row(batch, out):
    lines = [
        '{"text": "a", "sum": NaN, "most": -Infinity}',
        '{"text": "b", "note": {"cut": ["\\ud83d"]}, "most": 1e999}',
        '{"text": NaN, "sum": 1}',
        '{"text": "cut \\ud83d"}',
        '{"text": "c", "text": "d"}',
        '{"text": [{"a": 1, "a": 2}]}',
        '{"text": {"a": 1e999}}',
        '{"text": %s}' % ("[" * 300 + "]" * 300),
    ]
    result = batch("\n".join(lines), "--column", "text", name="in.jsonl", out=out)
    assert "2 labelled, 6 with an error" in result.stdout, result.output


def test_a_text_that_looks_like_a_workbooks_escape_stays_as_typed(batch, tmp_path):
    texts = ["file_x0041_name", "_x0041_x0042_", "_x0041\x01", "_x005F_"]
    batch("\n".join(["text", *texts]), out="out.xlsx")
    rows = open_table(tmp_path / "out.xlsx", ReadOptions(), ["text"]).rows()
    assert [row.cells["text"] for row in rows] == texts


def test_memory_does_not_grow_with_the_rows(batch, tmp_path):
    def peak(rows):
        (tmp_path / "in.csv").write_text("note,text\n,Hi\n" + f"{'x' * 1000},\n" * rows)
        tracemalloc.start()
        assert batch(None, "--column", "text", out=f"{rows}.csv").exit_code == 0
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(1)  # The first run pays for imports.
    assert peak(5000) - peak(50) < 5000 * 1000 / 10


def test_in_process_it_gives_the_servers_answers(batch, tmp_path, real):
    batch(CLEAN, out="remote.csv", target=real.target)
    batch(CLEAN, "--model", MODEL, dtype="float32", readout="plain")
    local, remote = (rows_of(tmp_path / name)[1] for name in ("out.csv", "remote.csv"))
    assert (local[2], float(local[3])) == (remote[2], pytest.approx(float(remote[3]), abs=2e-4))


def test_a_parquet_folder_is_one_input_and_takes_no_output(batch, tmp_path):
    (tmp_path / "in").mkdir()
    for text in "ab":
        pq.write_table(pa.table({"text": [text]}), tmp_path / f"in/{text}.parquet")
    assert "part of the input" in batch(None, name="in", out="in/out.parquet").stderr
    assert "2 labelled" in batch(None, name="in").stdout


def test_progress_over_parquet_cells_in_their_stored_spelling_resumes(batch, tmp_path, model):
    def resumed(last):
        sums = pa.array([19.99, 0.5, last], pa.float32())
        pq.write_table(pa.table({"text": list("abc"), "sum": sums}), tmp_path / "in.parquet")
        return batch(None, "--keep-unverified", name="in.parquet")

    stored = zip("abc", ["19.989999771118164", "0.5", "1.0"], strict=True)
    states = [[n, {"text": text, "sum": sum_}] for n, (text, sum_) in enumerate(stored, 1)]
    save_progress_without_a_fingerprint(tmp_path / "out.csv.progress", states, model.id)
    assert "that differ" in resumed(2).stderr
    assert "3 labelled" in resumed(1).stdout
    rows = rows_of(tmp_path / "out.csv")
    assert [row[1:3] for row in rows[1:3]] == [["19.99", "yes"], ["0.5", "no"]]
