"""One key's work, or its failure, never holds up another's."""

import asyncio
import gc
import threading
import time

import pytest

from scorer_service.errors import Reason, ScorerError
from scorer_service.intake.collector import without_collecting
from scorer_service.judging.questions import Kind, Option, Question, Request
from scorer_service.judging.readouts.plain import Plain
from scorer_service.v1 import scorer_pb2 as pb
from tests.bodies import rpc
from tests.processes import invoke
from tests.servers import AUTH, ScriptedEngine, altered, bearer, eventually

sqlite = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


@sqlite
def test_a_stream_is_let_in_while_another_keys_long_rows_wait(
    tmp_path, store, store_settings, start
):
    def stream(text, count, metadata):
        item = pb.EvaluateStreamRequest(request=rpc(state={"text": text}))
        return service.stub.EvaluateStream(iter([item] * count), metadata=metadata)

    other = invoke(tmp_path, "keys", "add", "other", **store_settings).stdout.strip()
    service = start(store, queue_tokens=4000)
    service.engine.open.clear()
    long = stream("word " * 4000, 3, AUTH)
    eventually(lambda: service.engine.prompts)
    short = stream("Hello", 20, tuple(bearer(other).items()))
    eventually(lambda: len(service.engine.prompts) == 21, within_s=10)
    service.engine.open.set()
    assert sum(reply.HasField("response") for reply in [*long, *short]) == 23


@sqlite
def test_slow_planning_lets_other_keys_pass_and_ends_with_its_caller(
    tmp_path, store, store_settings, start, monkeypatch
):
    slow, read = [], Plain.read

    def slowly(plain, question, state):
        if state.text == "slow":
            slow.append(time.sleep(0.03))
        return read(plain, question, state)

    monkeypatch.setattr(Plain, "read", slowly)
    other = invoke(tmp_path, "keys", "add", "other", **store_settings).stdout.strip()
    service, asked = start(store), {"instructions": {"text": "Late?"}, "yes_no": {}}
    request = rpc(state={"text": "slow"}, questions=[asked | {"id": str(n)} for n in range(1024)])
    call = service.stub.Evaluate.future(request, metadata=AUTH)
    eventually(lambda: slow)
    assert service.evaluate(rpc(), other).answers
    call.cancel()
    assert service.evaluate(rpc()).answers  # A key's requests are planned in order.
    assert len(slow) < 512


def test_when_one_engine_fails_the_other_stops(blending, monkeypatch):
    broken, held = ScriptedEngine(), ScriptedEngine()
    broken.fail_with(ScorerError(Reason.ENGINE_FAILURE, "broken"))
    held.open = threading.Event()
    evaluator = altered(blending, engine=held, readout="names").evaluator
    monkeypatch.setattr(evaluator.readouts.encoder, "engine", broken)
    question = Question(Kind.CHOICE, "Which?", (Option("billing", ""), Option("delivery", "")))

    async def scenario():
        with pytest.raises(ScorerError, match="broken"):
            await evaluator.score(evaluator.plan(Request("My parcel is late", (question,))), "")
        return held.cancelled

    assert asyncio.run(scenario()) == 1


def test_a_host_that_has_turned_garbage_collection_off_keeps_it_off():
    gc.disable()
    try:
        without_collecting(list)
        assert not gc.isenabled()
    finally:
        gc.enable()
