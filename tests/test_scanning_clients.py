"""Scanning through /v1/classify, Scorer, batch and eval."""

import asyncio
import csv
import json
import math

import httpx
import jsonschema
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scorer_service import AsyncScorer, DeadlineExceeded, Scorer, SetupError
from scorer_service.api.answer_columns import added_columns
from scorer_service.fits.lookup import Fits
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions
from tests.bodies import NOUL, TICKET, choice, decisions, system_one
from tests.fits.samples import leaning
from tests.processes import invoke
from tests.servers import AUTH, KEY, altered, bridge_to, in_background, running

HARMLESS, BAD = "The weather was mild that week. ", "Buy zebras now!"
TEXT = "🎂" + HARMLESS * 40 + BAD + " " + HARMLESS * 20
# The model reads this in another spelling, which is shorter.
UNTIDY = (
    "  - "
    + "Cafe\u0301 au lait,\xa0e\u0301te\u0301.\r\n" * 30
    + "Buy ze\u0301 zebras now!\r\nBye. "
)
QUESTIONS = {"q": NOUL}


@pytest.fixture
def knowing(scripted, tokenizer):
    scripted.engine.scores = lambda p: (
        [-0.001, -9] if "zebras" in tokenizer.decode(p.token_ids) else [-9, -0.001]
    )
    return scripted


@pytest.fixture
def scorer(knowing):
    with Scorer(target=knowing.target, api_key=KEY) as connected:
        yield connected


@pytest.fixture
def command(knowing, tmp_path):
    def run(verb, name, *options):
        (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
        given = tmp_path / name, "--questions", tmp_path / "q.json", *options
        return invoke(tmp_path, verb, *given, target=knowing.target, api_key=KEY)

    return run


def part_of(text, row):
    return text[int(row["q_span_start"]) : int(row["q_span_stop"])]


def test_classify_takes_questions_and_says_where_only_in_a_scan(knowing):
    document = httpx.get(knowing.url + "/openapi.json").json()
    operation = document["paths"]["/v1/classify"]["post"]

    def answer(state, **more):
        body = {"state": state, "questions": QUESTIONS, **more}
        response = knowing.http.post("/v1/classify", json=body).raise_for_status().json()
        for value, part in (
            (body, operation["requestBody"]),
            (response, operation["responses"]["200"]),
        ):
            jsonschema.validate(value, document | part["content"]["application/json"]["schema"])
        return response["answers"]["q"]

    assert list(answer(TEXT)) == ["type", "noul"]
    found = answer(TEXT, scan=True, part_tokens=8)
    assert (list(found), TEXT[slice(*found["span"])]) == (["type", "noul", "span"], BAD)
    found = answer({"by": "bo", "chat": [HARMLESS] * 5 + [BAD]}, scan=True, part_tokens=8)
    assert (found["span"], found["field"]) == ([5, 6], "chat")
    schemas = document["components"]["schemas"]
    scanning = {n for n, s in schemas.items() if s["properties"].keys() & {"scan", "span", "field"}}
    assert all(name.startswith(("Classif", "Placed")) for name in scanning)


def test_a_classifier_says_where_by_name_or_by_its_question(model, knowing):
    question = choice() | {"instructions": "Which team?", "criteria": {"z": "Is z", "a": "Is a"}}
    with (
        running(altered(model, engine=knowing.engine, fits=Fits([leaning()]))) as service,
        Scorer(target=service.target, api_key=KEY) as scorer,
    ):
        plain = service.http.post("/v1/classify", json={"state": "x", "classifiers": ["team"]})
        [named] = scorer.ask("Hello", ["team@1"], scan=True).items()
        [worded] = scorer.ask("Hello", {"mine": question}, scan=True).items()
    assert not plain.json()["answers"]["team"].keys() & {"span", "field"}
    assert (named[0], worded[0], named[1] == worded[1]) == ("team", "mine", True)
    assert (named[1].span, named[1].field, named[1].version) == ((0, 5), None, 1)


@pytest.mark.parametrize(
    ("more", "loc"),
    [
        ({}, ["classifiers"]),
        ({"classifiers": ["a"], "questions": QUESTIONS}, ["classifiers"]),
        ({"questions": {}}, ["questions"]),
        ({"questions": {"q": choice()}, "scan": True}, ["questions", "q", "criteria"]),
        ({"questions": QUESTIONS, "scan": "yes"}, ["scan"]),
        ({"questions": QUESTIONS, "part_tokens": 64}, ["part_tokens"]),
        ({"questions": QUESTIONS, "scan": True, "part_tokens": 2**32}, ["part_tokens"]),
    ],
)
def test_classify_names_the_wrong_field(scripted, more, loc):
    refused = scripted.http.post("/v1/classify", json={"state": "x", **more})
    assert (refused.status_code, refused.json()["detail"][0]["loc"]) == (422, ["body", *loc])


def test_the_other_formats_do_not_scan_and_each_gives_the_whole_advice(scripted):
    long, post = "word " * 9000, scripted.http.post
    predicate = {"type": "predicate", "name": "q", "instructions": "Is it late?"}
    for path, body in {
        "/v1/systemone": system_one(state=long),
        "/v1/decisions": decisions(input=long),
        "/openai/v1/decisions": decisions(predicate, input=long),
        "/v1/classify": {"state": long, "questions": QUESTIONS},
    }.items():
        assert "use scan (gRPC, /v1/classify, Scorer or batch)" in post(path, json=body).text
        assert post(path, json=body | {"scan": True}).is_success == (path == "/v1/classify")


def test_the_clients_and_the_bridges_own_deadlines_give_advice_to_a_scan(scorer, knowing):
    knowing.engine.open.clear()
    for scan in (True, False):
        with pytest.raises(DeadlineExceeded) as caught:
            scorer.ask("x", QUESTIONS, timeout_s=0.1, scan=scan)
        assert ("SCORER_TIMEOUT_S, or the stream" in str(caught.value)) == scan
    with in_background(bridge_to(knowing.target, timeout_s=0.1)) as url:
        body = {"state": "x", "questions": QUESTIONS, "scan": True}
        late = httpx.post(url + "/v1/classify", json=body, headers=dict(AUTH))
    assert (late.status_code, "SCORER_TIMEOUT_S, or the stream" in late.text) == (504, True)


def test_each_method_scans_and_so_does_its_asyncio_twin(scorer, knowing):
    options = {"scan": True, "part_tokens": 8}
    frame = pl.DataFrame({"text": [HARMLESS * 1300 + BAD, HARMLESS], "q": ["yes", "no"]})
    on_frame = {"column": "text", "progress": False, "scan": True}

    async def twin():
        async with AsyncScorer(target=knowing.target, api_key=KEY) as other:
            return (
                await other.ask(TEXT, QUESTIONS, **options),
                [row async for row in other.ask_many([TEXT], QUESTIONS, **options)],
                (await other.label(frame, QUESTIONS, **on_frame)).to_dicts(),
                (await other.evaluate(frame, QUESTIONS, **on_frame))["q"].accuracy,
            )

    one = scorer.ask(TEXT, QUESTIONS, **options)
    assert (TEXT[slice(*one["q"].span)], one["q"].field) == (BAD, None)
    assert list(scorer.ask_many([TEXT], QUESTIONS, **options)) == [one]
    rows = scorer.label(frame, QUESTIONS, **on_frame).to_dicts()
    assert part_of(rows[0]["text"], rows[0]).endswith(BAD)
    assert scorer.evaluate(frame, QUESTIONS, **on_frame)["q"].accuracy == 1
    assert asyncio.run(twin()) == (one, [one], rows, 1)


def test_every_kind_of_answer_has_a_span(scripted):
    with Scorer(target=scripted.target, api_key=KEY) as scorer:
        answers = scorer.ask({"body": "Hello"}, TICKET["questions"], scan=True)
    assert [(a.span, a.field) for a in answers.values()] == [((0, 5), "body")] * 3


@pytest.mark.parametrize("column", ["text", None])
def test_a_frames_spans_count_in_its_own_cells(scorer, column):
    frame = pd.DataFrame({"id": ["a", "b"], "text": [UNTIDY, " "]}, index=[7, 7])
    labelled = scorer.label(frame, QUESTIONS, column, False, scan=True, part_tokens=12)
    row = labelled.iloc[0]
    assert part_of(UNTIDY, row).startswith("Buy ze\u0301 zebras now!")
    assert pd.isna(row["q_span_field"]) if column else row["q_span_field"] == "text"
    assert added_columns(labelled.columns) == set(labelled.columns) - {"id", "text"}


def test_what_cannot_be_scanned_is_refused_before_any_work(scorer, command, knowing, tmp_path):
    for options, words in (
        ({"part_tokens": 64}, "needs scan=True"),
        ({"scan": True, "part_tokens": 7}, "from 8"),
        ({"scan": True, "part_tokens": 9.5}, "whole number"),
        ({"scan": True, "agreement": 0.9}, "scan and agreement"),
    ):
        with pytest.raises(SetupError, match=words):
            scorer.label(pl.DataFrame({"text": ["x"]}), QUESTIONS, **options)
    (tmp_path / "in.csv").write_text("text\nx\n")
    refused = command("batch", "in.csv", "--out", tmp_path / "o.csv", "--scan", "--agreement", 0.9)
    assert ("scan and agreement" in refused.stderr, knowing.engine.prompts) == (True, [])


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet", ".xlsx"])
def test_a_batch_finds_a_sentence_in_a_long_cell_as_the_output_has_it(command, tmp_path, suffix):
    words = 400 if suffix == ".xlsx" else 40_000  # A workbook's cell holds 32,767 characters.
    text = UNTIDY.replace("Buy", "extraordinarily mild weather now. " * (words // 4) + "\r\nBuy")
    text = text.replace("Bye. ", "x " * 398)  # It fills a part of its own.
    with (tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], [text]])
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": text}))
    pq.write_table(pa.table({"text": [text]}), tmp_path / "in.parquet")
    out, name = tmp_path / f"out{suffix}", "in" + suffix.replace(".xlsx", ".csv")
    result = command("batch", name, "--out", out, "--scan", "--part-tokens", 400)
    assert "1 labelled" in result.stdout
    [row] = (row.cells for row in open_table(out, ReadOptions()).rows())
    assert (row["q_answer"], bool(row["q_span_field"])) == ("yes", False)
    part = part_of(row["text"], row)
    assert (part.endswith("Buy ze\u0301 zebras now!"), len(part) < 4000) == (True, True)


@pytest.mark.parametrize(
    ("first", "other", "words"),
    [
        ([], ["--scan"], "without --scan."),
        (["--scan"], [], "with --scan and no --part-tokens."),
        (["--scan", "--part-tokens", 20], ["--scan"], "with --scan --part-tokens 20."),
    ],
)
def test_a_batch_resumes_only_as_it_began(command, knowing, tmp_path, first, other, words):
    (tmp_path / "in.csv").write_text(f"text\nFine\n{BAD}\n")
    out, scores = tmp_path / "out.csv", knowing.engine.scores
    knowing.engine.scores = lambda p: [math.nan] * 2 if scores(p)[0] > -1 else scores(p)
    assert "1 labelled" in command("batch", "in.csv", "--out", out, *first).stdout
    out.unlink()
    knowing.engine.scores, knowing.engine.prompts = scores, []
    assert words in command("batch", "in.csv", "--out", out, *other).stderr
    assert "2 labelled" in command("batch", "in.csv", "--out", out, *first).stdout
    assert len(knowing.engine.prompts) == 1


def test_eval_and_score_scan(command, knowing, tmp_path):
    (tmp_path / "in.csv").write_text(f"text,q\n{HARMLESS * 1300}{BAD},yes\n{HARMLESS},no\n")
    assert "use scan" in command("eval", "in.csv").stderr
    report = json.loads(command("eval", "in.csv", "--scan", "--json").stdout)
    assert report["questions"]["q"]["accuracy"] == 1
    (body := tmp_path / "body.json").write_text(json.dumps(system_one(state=BAD, scan=True)))
    printed = invoke(tmp_path, "score", body, target=knowing.target, api_key=KEY).stdout
    assert json.loads(printed)["answers"]["q"]["span"] == [0, len(BAD)]
