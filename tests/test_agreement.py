"""`batch --agreement` and `label(agreement=)`, with scripted scores and the real encoder."""

import _thread
import asyncio
import contextlib
import csv
import itertools
import json
import re
import sqlite3

import pandas as pd
import polars as pl
import pytest

from scorer_service import AsyncScorer, Scorer, SetupError
from scorer_service.api.answer_columns import added_columns
from scorer_service.api.workflows import agreement
from scorer_service.api.workflows.agreement_ledger import Ledger
from scorer_service.api.workflows.agreement_report import AgreementReport
from scorer_service.api.workflows.agreement_teacher import ModelTeacher
from scorer_service.errors import ScorerError
from scorer_service.fits.lookup import Fits
from tests.fits.samples import leaning
from tests.processes import invoke
from tests.servers import KEY, altered, running

THINGS = ["bus", "train", "taxi", "ferry", "soup", "pizza", "salad", "cake"]
TEXTS = [f"{thing} {number}" for thing, number in itertools.product(THINGS, range(75))]
QUESTIONS = {
    "topic": {
        "type": "choice",
        "instructions": "Which topic?",
        "criteria": {"travel": None, "food": None},
    },
    "lucky": {"type": "noul", "instructions": "Is it lucky?"},
}


def topic_of(text):
    return "travel" if text.split()[0] in THINGS[:4] else "food"


def assert_promise_kept(rows):
    assert [row["text"] for row in rows] == TEXTS
    differing = [row for row in rows if row["topic_answer"] != topic_of(row["text"])]
    assert len(differing) <= 0.1 * len(rows)
    assert all(row["topic_by"] == "student" for row in differing)


@pytest.fixture
def server(scripted, tokenizer, monkeypatch):
    """It knows the topic, and its luck is noise."""

    def scores(prompt):
        words = tokenizer.decode(prompt.token_ids)
        if "lucky" in words:
            first = hash(prompt.token_ids) % 7 < 3
        else:
            first = re.search(r"(bus|train|taxi|ferry) \d+", words.rpartition("user")[2])
        return [-0.1, -3] if first else [-3, -0.1]

    scripted.engine.scores = scores
    monkeypatch.setattr(agreement, "FEWEST_ROWS", 500)
    monkeypatch.setattr(agreement, "SAMPLE_ROWS", 80)
    return scripted


@pytest.fixture
def slow_model(monkeypatch):
    monkeypatch.setattr(agreement, "WASTED_SHARE", 1e6)


def test_a_batch_keeps_its_promise_across_crashes(server, slow_model, tmp_path, monkeypatch):
    (tmp_path / "in.csv").write_text("\n".join(["text", "", *TEXTS]))
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))

    def batch(*options):
        files = tmp_path / "in.csv", "--questions", tmp_path / "q.json", "--out", tmp_path / "o.csv"
        return invoke(tmp_path, "batch", *files, *options, target=server.target, api_key=KEY)

    def crash_while_settling(ledger, line, question, shares, by_student, add=Ledger.add):
        add(ledger, line, question, shares, by_student)
        if by_student and line > 300:
            raise MemoryError

    def crash(_):
        raise MemoryError

    for crashing in [(Ledger, "add", crash_while_settling), (ModelTeacher, "finish", crash)]:
        with monkeypatch.context() as patch:
            patch.setattr(*crashing)
            assert isinstance(batch("--agreement", 0.9).exception, MemoryError)
        with contextlib.closing(sqlite3.connect(tmp_path / "o.csv.progress")) as saved:
            [[students]] = saved.execute("SELECT sum(by_student) FROM probabilities")
        assert (students > 0) == (crashing[0] is ModelTeacher)
    assert b"pizza" not in (tmp_path / "o.csv.progress").read_bytes()
    for other in [(), ("--agreement", 0.8)]:
        refusal = batch(*other)
        assert "run with --agreement 0.9" in refusal.output + str(refusal.exception)

    result = batch("--agreement", 0.9)
    with (tmp_path / "o.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["text"]]
    assert_promise_kept(rows)
    assert sum(row["topic_by"] == "student" for row in rows) == students > 100
    assert {row["lucky_by"] for row in rows} == {"model"}
    assert len(server.engine.prompts) == 2 * len(TEXTS) - students
    assert f"the student answered {students} rows" in result.stdout
    assert "Agreement by the model's answer: travel " in result.stdout
    assert added_columns(rows[0]) == rows[0].keys() - {"text"}


def test_label_has_a_student_and_a_report(server, slow_model):
    reports, frame = [], pd.DataFrame({"text": [*TEXTS, " "]})
    with Scorer(target=server.target, api_key=KEY) as scorer:
        asked = {"topic": QUESTIONS["topic"]}
        found = scorer.label(frame, asked, "text", False, agreement=0.9, on_report=reports.append)
        with pytest.raises(SetupError, match=r"such as 0\.95, not 95"):
            scorer.label(frame, asked, agreement=95)
    assert_promise_kept(found[:-1].to_dict("records"))
    assert "blank" in found.scorer_error.iloc[-1]
    students = (found.topic_by == "student").sum()
    assert students == reports[0].questions["topic"].student_rows > 300
    assert len(server.engine.prompts) == len(TEXTS) - students


def test_a_scale_has_a_student_and_a_classifiers_question_keeps_its_flags(
    server, slow_model, model, tmp_path
):
    team = {"type": "choice", "instructions": "Which team?", "criteria": {"z": "Is z", "a": "Is a"}}
    scale = {"type": "score", "instructions": "How edible?", "criteria": ["travel", "food"]}
    (tmp_path / "in.csv").write_text("\n".join(["text", *TEXTS]))
    (tmp_path / "q.json").write_text(json.dumps({"team": team, "topic": scale}))
    files = tmp_path / "in.csv", "--questions", tmp_path / "q.json", "--out", tmp_path / "o.csv"
    options = "--agreement", 0.9, "--review-below", 0.01
    with running(altered(model, engine=server.engine, fits=Fits([leaning()]))) as own:
        result = invoke(tmp_path, "batch", *files, *options, target=own.target, api_key=KEY)
    assert "team: the model answered every row, as it is a classifier" in result.stdout
    assert f"{len(TEXTS)} to review" in result.stdout  # It has no threshold.
    assert_promise_kept(rows := pd.read_csv(tmp_path / "o.csv").to_dict("records"))
    assert sum(row["topic_by"] == "student" for row in rows) > 300


def test_ctrl_c_keeps_the_answers_of_label(server, slow_model):
    scores = server.engine.scores

    def interrupting(prompt):
        if prompt is server.engine.prompts[0]:
            _thread.interrupt_main()
        return scores(prompt)

    server.engine.scores, asked = interrupting, {"topic": QUESTIONS["topic"]}
    with (
        Scorer(target=server.target, api_key=KEY) as scorer,
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        scorer.label(pd.DataFrame({"text": TEXTS}), asked, "text", False, agreement=0.9)
    assert 0 < caught.value.labelled.topic_answer.count() == len(server.engine.prompts) < len(TEXTS)


@pytest.mark.parametrize(("rows", "why"), [(5, "at least 500 rows"), (500, "too fast")])
def test_where_a_student_cannot_pay_no_encoder_is_loaded(server, monkeypatch, rows, why):
    monkeypatch.setattr(agreement, "Vectors", None)
    reports, frame = [], pl.DataFrame({"text": TEXTS[:rows]})

    async def label(**options):
        async with AsyncScorer(target=server.target, api_key=KEY) as scorer:
            return await scorer.label(frame, QUESTIONS, "text", False, **options)

    found = asyncio.run(label(agreement=0.95, on_report=reports.append))
    assert len(server.engine.prompts) == 2 * rows
    assert found.drop("topic_by", "lucky_by").equals(asyncio.run(label()))
    assert set(found["topic_by"]) == {"model"}
    assert why in str(reports[0])


def test_a_malformed_question_ends_label_and_is_named(server):
    empty = {"q": {"type": "choice", "instructions": "Which?", "criteria": {}}}
    with (
        Scorer(target=server.target, api_key=KEY) as scorer,
        pytest.raises(ScorerError, match=r"questions\.q\.criteria") as caught,
    ):
        scorer.label(pd.DataFrame({"text": TEXTS}), empty, "text", False, agreement=0.9)
    assert len(caught.value.labelled) == len(TEXTS)


def test_an_error_names_its_question_when_only_some_were_asked(server, monkeypatch):
    def ask_only_the_second(run):
        run._teacher.ask({1: [0]})
        return AgreementReport(0.9, 1, {})

    monkeypatch.setattr(agreement.AgreementRun, "_settle", ask_only_the_second)
    asked = QUESTIONS | {"lucky": {"type": "noul", "instructions": "Is it lucky? " * 3000}}
    with Scorer(target=server.target, api_key=KEY) as scorer:
        found = scorer.label(pd.DataFrame({"text": ["bus"]}), asked, "text", False, agreement=0.9)
    assert found.scorer_error[0].startswith("questions.lucky: ")
