import asyncio
import contextlib
import json
import sqlite3
import subprocess
import time

import pandas as pd
import pytest
import sqlalchemy as sa

from scorer_service.access import gate, recordings, schema
from scorer_service.api.rows.labelled import read_labelled
from scorer_service.errors import SetupError
from scorer_service.fits.lookup import Fits
from scorer_service.tables.table import ReadOptions
from tests.bodies import TICKET, rpc
from tests.fits.samples import leaning
from tests.servers import ScriptedEngine, altered, bearer, eventually, running

STATE = {"z": "返金\x00 please", "a": [1, 2.0]}


def stored(store):
    with store.for_command() as connection:
        return list(recordings.find(connection))


def test_only_recorded_keys_are_recorded_and_found_by_request_id(operator, store, start):
    quiet, recorded = operator.add(name="quiet"), operator.add("--record")
    service = start(store)
    service.evaluate(rpc(), quiet)
    response = service.http.post("/v1/systemone", json=TICKET, headers=bearer(recorded))
    shown = json.loads(operator.run("recordings", "show", response.headers["X-Request-Id"]))
    assert (shown["state"], shown["answers"]) == (TICKET["state"], response.json()["answers"])
    assert len(stored(store)) == 1
    assert "no recording" in operator.attempt("recordings", "show", "other").output


def test_a_labelled_export_asks_the_same_questions_again(operator, store, start, tmp_path):
    key = operator.add()
    operator.run("keys", "record", "team")
    start(store).http.post("/v1/systemone", json=TICKET | {"state": STATE}, headers=bearer(key))
    row = json.loads(operator.run("recordings", "export", "--key", "team"))
    assert row["expected"] == {"team": None, "refund": None, "mood": None}

    row["expected"] = {"team": "billing", "refund": True, "mood": 2}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    [labelled], _ = read_labelled(tmp_path / "rows.jsonl", None, None, ReadOptions())
    [original] = stored(store)
    request = type(labelled.request).FromString(original.request)
    assert labelled.request.state == request.state
    assert list(labelled.request.questions) == list(request.questions)


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_flagged_answers_come_back_as_labels_beside_the_first_ones(
    operator, store, model, tmp_path
):
    states = [STATE, "=1+1", '{"a": "a text"}', " two\r\nlines\xa0", "plain", ["e\u0301\xa0"]]
    headers, fit = bearer(operator.add("--record")), leaning(name="router")
    fits = Fits([fit], [fit])
    with running(altered(model, engine=ScriptedEngine(), fits=fits), store) as service:
        service.http.post("/v1/systemone", json=TICKET, headers=headers)
        for state, name in zip(states, ["router", "router@1"] * 3, strict=True):
            body = {"state": state, "classifiers": [name]}
            service.http.post("/v1/classify", json=body, headers=headers).raise_for_status()
    team = {"type": "choice", "instructions": "Which team?", "criteria": {"z": "Is z", "a": "Is a"}}
    (questions := tmp_path / "q.json").write_text(json.dumps({"team": team}))

    def read(name):
        given = tmp_path / name, questions, "text", ReadOptions()
        return read_labelled(*given, corrected=True)[0]

    assert len(operator.run("recordings", "export").splitlines()) == 7
    flagged = operator.run("recordings", "export", "--needs-review")
    rows = list(map(json.loads, flagged.splitlines()))
    verdict = {"classifier": "router", "version": 1, "needs_review": True, "out_of_scope": False}
    assert rows[1]["verdicts"] == {"router@1": verdict}
    labelled = (row | {"expected": dict.fromkeys(row["expected"], "a")} for row in rows)
    (tmp_path / "lines.jsonl").write_text("\n".join(map(json.dumps, labelled)))
    alone, _ = read_labelled(tmp_path / "lines.jsonl", None, None, ReadOptions())
    assert {(e.name, e.question) for row in alone for e in row.examples} == {
        ("router", fit.question)
    }
    found = [(e.name, e.label) for row in read("lines.jsonl") for e in row.examples]
    assert found == [("team", 1)] * 6

    sent = [type(rpc()).FromString(recording.request).state for recording in stored(store)[1:]]
    tables = [f"review.{suffix}" for suffix in ("csv", "xlsx", "parquet", "jsonl")]
    for name in tables:
        operator.run("recordings", "export", "--needs-review", "--out", tmp_path / name)
    for name in ["lines.jsonl", *tables]:
        assert [row.state for row in read(name)] == sent
    table = pd.read_csv(tmp_path / "review.csv")
    assert table.loc[1, ["state", "router_version", "router_needs_review"]].tolist() == [
        '"=1+1"',
        1,
        True,
    ]
    header, _, body = (tmp_path / "review.csv").read_bytes().partition(b"\n")
    (tmp_path / "upper.csv").write_bytes(header.upper() + b"\n" + body)
    upper, lower = (
        [(row.state, row.examples[0].label) for row in read(name)]
        for name in ("upper.csv", "review.csv")
    )
    assert upper == lower
    with pytest.raises(SetupError, match="pass --corrected"):
        read_labelled(tmp_path / "review.csv", questions, None, ReadOptions())
    again = operator.attempt("recordings", "export", "--out", tmp_path / "review.csv")
    assert "exists already" in again.output

    (tmp_path / "first.csv").write_text("id,text,team\n7,Hello,z\n")
    assert [row.examples[0].place for row in read("first.csv")] == ["line 2 of first.csv"]


@pytest.mark.parametrize("by", ["server", "command"])
def test_recordings_are_deleted_after_30_days(operator, store, start, by):
    key = operator.add("--record")
    service = start(store)
    table = schema.recordings
    for request_id, days in (("old", 30.01), ("young", 29.99)):
        service.evaluate(rpc(), key, metadata=[("x-request-id", request_id)])
        with store.for_command() as connection:
            aged = table.update().values(created_at=table.c.created_at - days * 86400)
            connection.execute(aged.where(table.c.request_id == request_id))
    if by == "server":
        start(store)
    else:
        operator.run("keys", "list")
    eventually(lambda: [recording.request_id for recording in stored(store)] == ["young"])


def add_expired(store, table, count, text=b"zebra"):
    row = {"key_id": 1, "request_id": "old"}
    if table is schema.recordings:
        row |= {"created_at": time.time() - 31 * 86400, "request": text, "response": b""}
    else:
        row |= {"attempt_id": "", "tokens": 1, "settled": True, "expires_at": 0}
    with store.for_command() as connection:
        connection.execute(table.insert(), [row | {"call_id": str(n)} for n in range(count)])


def count_rows(connection, table):
    return connection.scalar(sa.select(sa.func.count()).select_from(table))


@pytest.mark.parametrize(
    ("table", "count", "size", "most"),
    [
        (schema.recordings, 1200, 10, 500),
        (schema.recordings, 6, 2 * 2**20, 2),
        (schema.charges, 1200, 0, 500),
    ],
    ids=["many", "large", "charges"],
)
def test_other_work_passes_between_the_steps_of_a_sweep(operator, store, table, count, size, most):
    operator.add()
    add_expired(store, table, count, bytes(size))

    async def watch():
        left = [count]
        async with asyncio.timeout(20), gate.Gate(None, store).running():
            while left[-1]:
                left.append(await store.run(lambda connection: count_rows(connection, table)))
        return left

    assert sorted(set(asyncio.run(watch())), reverse=True) == [*range(count, 0, -most), 0]


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
def test_deleted_text_leaves_every_file_once_a_reader_has_finished(
    operator, store, store_settings, start, monkeypatch
):
    def on_disk():
        # Not read here: closing a file would drop the locks that this process holds on it.
        return subprocess.run(["grep", "-rq", "zebra", folder]).returncode == 0

    monkeypatch.setattr(gate, "CLEAN_EVERY_S", 0.1)
    folder, key = store_settings["data_dir"], operator.add("--credit", 10**6)
    add_expired(store, schema.recordings, 10, b"zebra" * 2000)
    with contextlib.closing(sqlite3.connect(folder / "store.sqlite")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM recordings").fetchone()
        service = start(store)
        assert all(service.evaluate(rpc(), key).answers for _ in range(5))
        assert on_disk()
    eventually(lambda: not on_disk())
