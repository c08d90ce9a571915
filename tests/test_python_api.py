import asyncio
import contextlib
import decimal
import itertools
import json
import math
import os
import pickle
import signal
import subprocess
import sys
import threading

import pandas as pd
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import scorer_service
from scorer_service import AsyncScorer, Scorer, SetupError
from scorer_service.client import channel
from scorer_service.errors import Reason, ScorerError
from scorer_service.fits.lookup import Fits
from scorer_service.intake.limits import STREAM_WINDOW
from tests.bodies import NOUL, TICKET, choice
from tests.fits.samples import leaning
from tests.processes import invoke
from tests.servers import KEY, MODEL, altered, eventually, in_background, running

QUESTIONS = {"late": NOUL}


@pytest.fixture
def scorer(scripted):
    scripted.engine.scores = lambda prompt: [-len(prompt.shared) / 1000, -1]
    with Scorer(target=scripted.target, api_key=KEY) as connected:
        yield connected


def test_in_process_and_inside_a_running_loop_it_gives_the_servers_answers(real):
    async def notebook_cell():
        with Scorer(MODEL, dtype="float32", readout="plain") as local:
            return local.ask(TICKET["state"], TICKET["questions"])

    answers = asyncio.run(notebook_cell())
    expected = real.http.post("/v1/systemone", json=TICKET).json()["answers"]
    assert answers["team"].choice == expected["team"]["choice"]
    assert answers["refund"].noul == pytest.approx(expected["refund"]["noul"], abs=1e-4)
    assert answers["mood"].score == pytest.approx(expected["mood"]["score"], abs=1e-4)


def test_ask_many_is_lazy_and_keeps_the_order(scorer):
    taken = itertools.count()
    answers = scorer.ask_many(("word " * (next(taken) % 50) for _ in itertools.count()), QUESTIONS)
    shares = [row["late"].noul for row in itertools.islice(answers, 50)]
    assert shares[1:] == sorted(shares[1:], reverse=True)
    assert next(taken) <= 50 + STREAM_WINDOW


def test_errors_are_typed_and_name_the_field_as_it_was_written(scorer, scripted):
    with pytest.raises(scorer_service.InvalidRequest, match=r"questions\.q\.criteria") as caught:
        scorer.ask("x", {"q": choice()})
    assert type(pickle.loads(pickle.dumps(caught.value))) is scorer_service.InvalidRequest
    with pytest.raises(scorer_service.NotFound):
        scorer.ask("x", ["no such classifier"])
    with (
        Scorer(target=scripted.target, api_key="no") as other,
        pytest.raises(scorer_service.AccessDenied),
    ):
        list(other.ask_many(["x"], QUESTIONS))
    states = ["fine", None, {"a": {1}}, "\ud83d", {"a": math.nan}, "x" * 3 * 2**20]
    fine, *errors = scorer.ask_many(states, QUESTIONS, return_errors=True)
    assert (list(fine), {type(error) for error in errors}) == (
        ["late"],
        {scorer_service.InvalidRequest},
    )
    with pytest.raises(SetupError, match="no setting 'fit'"):
        Scorer(fit="x")


def test_it_tries_again_only_where_that_is_safe_and_until_the_deadline(start):
    service = start()
    faults = iter([Reason.OVERLOADED, None, Reason.ENGINE_FAILURE])

    def scores(prompt):
        if reason := next(faults):
            raise ScorerError(reason, "no", retry_after_s=0.01)
        return [-1, -1]

    service.engine.scores = scores
    with Scorer(target=service.target, api_key=KEY) as scorer:
        assert scorer.ask("x", QUESTIONS)["late"].noul == 0.5
        with pytest.raises(ScorerError, match="no"):
            scorer.ask("x", QUESTIONS)
        assert len(service.engine.prompts) == 3
        service.engine.open.clear()
        with pytest.raises(scorer_service.DeadlineExceeded):
            scorer.ask("x", QUESTIONS, timeout_s=0.5)
        eventually(lambda: service.engine.cancelled)
    with pytest.raises(SetupError, match="closed"):
        scorer.ask("x", QUESTIONS)


def test_the_asyncio_twin_and_classifiers_by_name(model, scripted):
    async def states():
        for number in range(300):
            yield str(number)

    async def main(target):
        async with AsyncScorer(target=target, api_key=KEY) as scorer:
            many = [row async for row in scorer.ask_many(states(), ["team"])]
            frame = await scorer.label(pl.DataFrame({"text": ["x"]}), ["team"], progress=False)
            return await scorer.ask("x", ["team"]), many, frame

    with running(altered(model, engine=scripted.engine, fits=Fits([leaning()]))) as service:
        one, many, frame = asyncio.run(main(service.target))
    assert (one["team"].choice, one["team"].version, many) == ("z", 1, [one] * 300)
    assert frame.select("team_answer", "team_version", "team_needs_review").row(0) == ("z", 1, True)


def test_a_frame_keeps_its_index_and_a_blank_text_costs_its_row(scorer, capsys):
    frame = pd.DataFrame(
        {"text": ["Late", None, " ", "Soon"], 5: [1, 2, 3, 4]}, index=[7, 7, "b", 0]
    )
    labelled = scorer.label(frame, QUESTIONS, column="text")
    assert (labelled.index.tolist(), list(frame)) == ([7, 7, "b", 0], ["text", 5])
    assert labelled["late_answer"].isna().tolist() == [False, True, True, False]
    assert (labelled["scorer_error"].iloc[1], "4/4" in capsys.readouterr().err) == (
        "the text is blank",
        True,
    )
    assert scorer.label(frame.iloc[:0], QUESTIONS).empty


def test_an_error_that_ends_labelling_carries_the_answers_so_far(start):
    service, count = start(), itertools.count()

    def scores(prompt):
        if next(count) == 2:
            raise ScorerError(Reason.INSUFFICIENT_CREDIT, "none left")
        return [-1, -1]

    service.engine.scores = scores
    with (
        Scorer(target=service.target, api_key=KEY) as scorer,
        pytest.raises(scorer_service.AccessDenied) as caught,
    ):
        scorer.label(pl.DataFrame({"text": ["x"] * 600}), QUESTIONS)
    labelled = caught.value.labelled
    assert labelled["late_answer"].count() == len(service.engine.prompts) - 1
    assert labelled["scorer_error"][-1] == "not sent"


def hold_the_first_row(service, interrupt):
    """Later rows are answered before it, and the 50th of those interrupts the caller."""
    score, answered = service.engine.score, []

    async def held(prompts, namespace, trace=None):
        if trace.request_id.endswith(".0"):
            await asyncio.Event().wait()
        results = await score(prompts, namespace, trace)
        answered.append(trace.request_id)
        if len(answered) == 50:
            interrupt()
        return results

    service.engine.score = held
    return answered


def test_ctrl_c_in_label_keeps_every_answer(start):
    service = start()
    answered = hold_the_first_row(service, lambda: os.kill(os.getpid(), signal.SIGINT))
    with Scorer(target=service.target, api_key=KEY) as scorer:
        with pytest.raises(KeyboardInterrupt) as caught:
            scorer.label(pd.DataFrame({"text": ["x"] * 600}), QUESTIONS)
        assert scorer.session.models().models
    labelled = caught.value.labelled
    assert labelled["late_answer"].count() == len(answered) >= 50
    assert labelled["scorer_error"].iloc[[0, -1]].tolist() == ["interrupted", "not sent"]


def test_cancelling_an_async_label_keeps_every_answer(start):
    service = start()

    async def main():
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        answered = hold_the_first_row(service, lambda: loop.call_soon_threadsafe(task.cancel))
        async with AsyncScorer(target=service.target, api_key=KEY) as scorer:
            with pytest.raises(asyncio.CancelledError) as caught:
                await scorer.label(pl.DataFrame({"text": ["x"] * 60}), QUESTIONS)
        assert caught.value.labelled["late_answer"].count() == len(answered) == 59

    asyncio.run(main())


def odd_columns():
    days, loop = [0, 3 * 10**6, 1], []
    loop.append(loop)
    dates = pl.Series(days).cast(pl.Date)
    yield from (dates, dates.cast(pl.Datetime("ms", "UTC")), dates.to_frame("on").to_struct())
    yield pl.Series([0, 2**62, 1]).cast(pl.Duration("ms"))
    yield pd.Series(pd.arrays.ArrowExtensionArray(pa.array(days, pa.date32())))
    for odd in (10**5000, loop, decimal.Decimal("sNaN"), "\ud83d"):
        yield pd.Series(["a", odd, "b"], dtype=object)


def test_a_cell_that_cannot_be_read_costs_only_its_row(scorer):
    for column in odd_columns():
        library = pl if isinstance(column, pl.Series) else pd
        labelled = scorer.label(library.DataFrame({"text": list("abc"), "odd": column}), QUESTIONS)
        assert [answer in ("yes", "no") for answer in labelled["late_answer"]] == [
            True,
            False,
            True,
        ]
        assert "cannot be" in labelled["scorer_error"][1]


def test_a_closed_scorer_keeps_no_file_open_and_disturbs_no_other(scorer, scripted):
    scorer.ask("x", QUESTIONS)
    before, closed = psutil.Process().num_fds(), []
    for _ in range(10):
        with Scorer(target=scripted.target, api_key=KEY) as other:
            other.ask("x", QUESTIONS)
        closed.append(other)
    eventually(lambda: psutil.Process().num_fds() < before + len(closed), within_s=5)
    unfinished = scorer.ask_many(["x"] * 3, QUESTIONS)
    assert next(unfinished)
    scorer.close()
    unfinished.close()


FORKING = """
import multiprocessing, sys
from scorer_service import Scorer, SetupError

def connect():
    return Scorer(target=sys.argv[1], api_key=sys.argv[2])

def ask(scorer):
    scorer.ask("x", {"late": {"type": "noul", "instructions": "Late?"}})

def child():
    for get in (connect, lambda: scorer):
        try:
            ask(get())
        except SetupError as error:
            print("spawn" in str(error), flush=True)
    scorer.close()

def fork():
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(10)
    print(process.exitcode, flush=True)
    process.kill()

with connect() as scorer:
    ask(scorer)
    fork()
    ask(scorer)
fork()
"""


def test_a_forked_process_is_told_to_spawn_and_its_parent_goes_on(scripted):
    command = sys.executable, "-c", FORKING, scripted.target, KEY
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout.split()) == (0, ["True", "True", "0"] * 2), ended.stderr


def test_what_is_no_frame_or_no_question_is_refused_whole(scorer):
    frame = pd.DataFrame({"text": ["a", "b"]})
    with pytest.raises(TypeError, match="use label"):
        scorer.ask_many(frame, QUESTIONS)
    for odd in (frame["text"], pl.LazyFrame({"a": [1]}), pd.concat([frame, frame], axis=1)):
        with pytest.raises(SetupError):
            scorer.label(odd, QUESTIONS)
    with pytest.raises(scorer_service.InvalidRequest, match=r"questions\.r"):
        scorer.label(frame, {"r": {"type": "noul"}})


def test_a_failed_row_changes_no_columns_type(model, scripted):
    frame = pd.DataFrame({"text": ["x", None]}, index=[5, 3])
    with (
        running(altered(model, engine=scripted.engine, fits=Fits([leaning()]))) as service,
        Scorer(target=service.target, api_key=KEY) as scorer,
    ):
        labelled = scorer.label(frame, ["team"])
    assert labelled[labelled["team_needs_review"]].index.tolist() == [5]
    assert labelled["team_version"].dtype == "Int64"


def test_an_async_feed_may_wait_for_its_answer_and_cancelling_stops_the_work(start):
    service = start()

    async def main():
        answered = asyncio.Event()

        async def states():
            yield "first"
            await answered.wait()
            yield "second"

        async with AsyncScorer(target=service.target, api_key=KEY) as scorer, asyncio.timeout(20):
            async for _ in scorer.ask_many(states(), QUESTIONS):
                answered.set()
            service.engine.open.clear()
            task = asyncio.create_task(scorer.label(pl.DataFrame({"text": ["x"]}), QUESTIONS))
            await asyncio.to_thread(eventually, lambda: len(service.engine.prompts) == 3)
            task.cancel()
            await asyncio.to_thread(eventually, lambda: service.engine.cancelled)

    asyncio.run(main())


def test_a_stream_that_is_done_counts_as_ok(start):
    service = start()
    with Scorer(target=service.target, api_key=KEY) as scorer:
        list(scorer.ask_many(["x"], QUESTIONS))
    eventually(lambda: service.metric("scorer_requests_total", method="Stream", status="OK"))


def test_a_stream_gives_up_on_a_server_that_has_frozen(start, monkeypatch):
    quick = [(name, n // 10 if "time" in name else n) for name, n in channel.OPTIONS]
    monkeypatch.setattr(channel, "OPTIONS", quick)
    host, port = start().target.split(":")
    frozen = threading.Event()

    async def copy(reader, writer):
        while data := await reader.read(2**16):
            if not frozen.is_set():
                writer.write(data)

    async def relay(reader, writer):
        back, onward = await asyncio.open_connection(host, port)
        with contextlib.closing(writer), contextlib.closing(onward):
            copies = map(asyncio.create_task, (copy(reader, onward), copy(back, writer)))
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)

    @contextlib.asynccontextmanager
    async def relaying():
        with contextlib.closing(await asyncio.start_server(relay, host, 0)) as server:
            yield f"{host}:{server.sockets[0].getsockname()[1]}"

    with in_background(relaying()) as target, Scorer(target=target, api_key=KEY) as scorer:
        scorer.ask("x", QUESTIONS)
        frozen.set()
        scorer.session.timeout_s = 0.5
        with pytest.raises(scorer_service.Unavailable):
            list(scorer.ask_many(["x"], QUESTIONS))


def test_parquet_may_have_numbered_columns_and_far_dates(tmp_path, scripted):
    table = pa.Table.from_pandas(pd.DataFrame([["a", "b"]]))
    pq.write_table(
        table.append_column("end", pa.array([3 * 10**6], pa.date32())), tmp_path / "in.parquet"
    )
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    out = tmp_path / "out.parquet"
    arguments = tmp_path / "in.parquet", "--questions", tmp_path / "q.json", "--out", out
    assert invoke(tmp_path, "batch", *arguments, target=scripted.target, api_key=KEY).exit_code == 0
    assert pd.read_parquet(out, columns=["0", "late_answer"]).shape == (1, 2)


def test_parquet_keeps_its_types_and_gives_the_answers_of_a_frame(tmp_path, scorer, scripted):
    stamps = pd.to_datetime(["2026-01-01T00:00:00.000000001Z", None])
    frame = pd.DataFrame(
        {"text": ["Late", "A bit late"], "at": stamps, "n": [1.5, None]}, index=["a", "b"]
    )
    frame.to_parquet(tmp_path / "in.parquet")
    (tmp_path / "in.csv").write_text("id,text,late\n007,Late,yes\n")
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))

    def run(verb, name, *more):
        arguments = (
            verb,
            tmp_path / name,
            "--questions",
            tmp_path / "q.json",
            "--column",
            "text",
            *more,
        )
        return invoke(tmp_path, *arguments, target=scripted.target, api_key=KEY)

    for source in ("in.parquet", "in.csv"):
        assert run("batch", source, "--out", tmp_path / f"{source}.parquet").exit_code == 0
    written = pd.read_parquet(tmp_path / "in.parquet.parquet")
    pd.testing.assert_frame_equal(written[list(frame)], frame)
    expected = scorer.label(frame, QUESTIONS, column="text")
    assert written["late_confidence"].tolist() == expected["late_confidence"].tolist()
    assert pd.read_parquet(tmp_path / "in.csv.parquet")["id"].tolist() == ["007"]
    assert (
        json.loads(run("eval", "in.csv.parquet", "--json").stdout)["questions"]["late"]["rows"] == 1
    )
    (tmp_path / "bad.parquet").write_text("text\nHi")
    assert "not a Parquet file" in run("eval", "bad.parquet").stderr
