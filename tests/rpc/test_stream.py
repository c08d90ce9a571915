import asyncio
import itertools
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import grpc
import pytest

from scorer_service import Scorer
from scorer_service.access import keyring
from scorer_service.access.keys import all_keys
from scorer_service.intake.limits import STREAM_WINDOW
from scorer_service.v1 import scorer_pb2 as pb
from scorer_service.v1.scorer_pb2_grpc import ScorerServiceStub
from tests.bodies import rpc
from tests.processes import invoke
from tests.servers import (
    AUTH,
    KEY,
    ScriptedEngine,
    altered,
    bearer,
    eventually,
    failure,
    reason_and_field,
    running,
)

sqlite = pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)


def item(number, **fields):
    return pb.EvaluateStreamRequest(id=str(number), request=rpc(**fields))


def stream(service, items, key=KEY):
    return service.stub.EvaluateStream(iter(items), metadata=tuple(bearer(key).items()))


def test_each_request_has_its_own_answer_or_error(scripted):
    replies = {
        r.id: r for r in stream(scripted, [item(0), item(1, model="other"), item(2, state={})])
    }
    assert replies["0"].response == scripted.evaluate(rpc())
    assert (replies["1"].error.reason, replies["2"].error.field) == ("UNKNOWN_MODEL", "state")
    assert (
        reason_and_field(failure(list, stream(scripted, [item(0)], "no")))[0] == "UNAUTHENTICATED"
    )


def test_bytes_that_are_no_message_cost_only_their_place(scripted):
    with grpc.insecure_channel(scripted.target) as channel:
        call = channel.stream_stream("/scorer_service.v1.ScorerService/EvaluateStream")
        sent = iter([b"\xff\xff", item(1).SerializeToString()])
        replies = map(pb.EvaluateStreamResponse.FromString, call(sent, metadata=AUTH))
        assert {reply.id: reply.error.reason for reply in replies} == {
            "": "INVALID_REQUEST",
            "1": "",
        }


def test_each_request_is_charged_even_under_one_stamp_and_none_past_the_credit(
    tmp_path, store, store_settings, start
):
    service = start(store, proxy_secret="a-secret-of-the-proxy")
    cost = service.evaluate(rpc()).usage.input_tokens
    key = invoke(
        tmp_path, "keys", "add", "t", "--credit", 200 * cost + 1, **store_settings
    ).stdout.strip()
    metadata = *bearer(key).items(), ("x-scorer-call", "a-secret-of-the-proxy:1")
    replies = service.stub.EvaluateStream(iter([item("same")] * 300), metadata=metadata)
    assert (
        sorted(reply.error.reason for reply in replies)
        == [""] * 200 + ["INSUFFICIENT_CREDIT"] * 100
    )
    assert invoke(tmp_path, "keys", "credit", "t", **store_settings).stdout.strip() == "1"


def test_a_full_queue_slows_the_stream_and_leaves_room_for_single_calls(start):
    service = start(queue_tokens=400)
    service.engine.open.clear()
    replies = stream(service, map(item, range(100)))
    eventually(lambda: service.engine.prompts)
    time.sleep(0.3)
    held = len(service.engine.prompts)
    single = service.stub.Evaluate.future(rpc(), metadata=AUTH)
    eventually(lambda: len(service.engine.prompts) == held + 1 < 20)
    service.engine.open.set()
    assert sum(reply.HasField("response") for reply in replies) == 100
    assert single.result().answers


@sqlite
def test_a_rate_limit_slows_the_stream(tmp_path, store, store_settings, start):
    limited = "keys", "add", "t", "--requests-per-minute", 120
    key, service = invoke(tmp_path, *limited, **store_settings).stdout.strip(), start(store)
    started = time.monotonic()
    assert sum(r.HasField("response") for r in stream(service, map(item, range(124)), key)) == 124
    assert time.monotonic() - started >= 1.9  # Two a second, after the first minute's.


def test_a_caller_who_never_reads_is_not_read_either(start):
    service, taken = start(), itertools.count()
    padding = "x" * 10_000  # It comes back with the response, so that gRPC's buffers fill soon.
    replies = stream(service, (item(f"{next(taken)}{padding}") for _ in range(100_000)))
    counts = [-1]
    while counts[-1] != len(service.engine.prompts) or not counts[-1]:
        counts.append(len(service.engine.prompts))
        time.sleep(1)
    assert STREAM_WINDOW // 2 < counts[-1] < next(taken) < 5000
    replies.cancel()
    eventually(lambda: service.metric("scorer_tokens_queued") == 0)


@sqlite
def test_revoking_a_key_ends_its_idle_stream(tmp_path, store, store_settings, start, monkeypatch):
    monkeypatch.setattr(keyring, "MAX_AGE_S", 0.1)
    key, items = (
        invoke(tmp_path, "keys", "add", "t", **store_settings).stdout.strip(),
        queue.Queue(),
    )
    replies = stream(start(store), iter(items.get, None), key)
    items.put(item(0))
    assert next(replies).HasField("response")
    invoke(tmp_path, "keys", "revoke", "t", **store_settings)
    assert reason_and_field(failure(next, replies))[0] == "UNAUTHENTICATED"
    items.put(None)


def test_draining_answers_what_was_begun_and_then_says_so(model):
    engine, answered = ScriptedEngine(), []
    engine.open.clear()
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        service = stack.enter_context(running(altered(model, engine=engine), queue_tokens=400))
        channel = grpc.insecure_channel(service.target)  # It outlives the server.
        replies = ScorerServiceStub(channel).EvaluateStream(map(item, range(1000)), metadata=AUTH)
        ending = pool.submit(failure, lambda: [answered.append(reply) for reply in replies])
        eventually(lambda: engine.prompts)
        threading.Timer(1.5, engine.open.set).start()
    assert reason_and_field(ending.result())[0] == "UNAVAILABLE"
    assert 0 < len(answered) == len(engine.prompts) < 20
    assert all(reply.HasField("response") for reply in answered)


def test_a_request_times_out_only_when_the_line_stands_still(start):
    service = start(timeout_s=2)
    waits = iter([0.8, 1.6, 2.4, 60])
    score = service.engine.score

    async def in_turn(prompts, namespace, trace=None):
        await asyncio.sleep(0 if namespace == "probe" else next(waits))
        return await score(prompts, namespace, trace)

    service.engine.score = in_turn
    reasons = [reply.error.reason for reply in stream(service, map(item, range(4)))]
    assert reasons == ["", "", "", "DEADLINE_EXCEEDED"]


def streams_ended(service):
    return service.metric("scorer_requests_total", method="Stream")


@pytest.fixture
def paying(tmp_path, store, store_settings, start, monkeypatch):
    """A service, a key with credit, and a count of the answers that the key has paid for."""
    monkeypatch.setattr(keyring, "MAX_AGE_S", 0.05)
    monkeypatch.setattr("scorer_service.rpc.stream.CHECK_EVERY_S", 0.05)
    monkeypatch.setattr("scorer_service.rpc.stream.LINGER_S", 0.05)
    monkeypatch.setattr("scorer_service.rpc.stream.SEND_S", 0.5, raising=False)
    service, credit = start(store), 10**6
    cost = service.evaluate(rpc()).usage.input_tokens
    key = invoke(tmp_path, "keys", "add", "t", "--credit", credit, **store_settings).stdout.strip()

    def paid():
        with store.for_command(writes=False) as connection:
            return (credit - all_keys(connection)[0].credit) / cost

    service.revoke = lambda: invoke(tmp_path, "keys", "revoke", "t", **store_settings)
    return service, key, paid


@sqlite
@pytest.mark.parametrize("ending", ["revoke", "stop"])
@pytest.mark.parametrize("finishes_writing", [True, False])
def test_an_asyncio_caller_who_pauses_pays_for_no_lost_answer(paying, ending, finishes_writing):
    service, key, paid = paying

    async def main():
        async with grpc.aio.insecure_channel(service.target) as channel:
            call = ScorerServiceStub(channel).EvaluateStream(metadata=tuple(bearer(key).items()))
            for number in range(30):
                await call.write(item(number))
            await asyncio.to_thread(eventually, lambda: paid() == 30)
            replies = [await call.read()]
            ended = asyncio.create_task(asyncio.to_thread(getattr(service, ending)))
            await (ended if ending == "revoke" else asyncio.sleep(0))
            await asyncio.sleep(0.3)
            with suppress(grpc.RpcError, asyncio.InvalidStateError):
                if finishes_writing:
                    await call.write(item(30))
                    await call.done_writing()
                await ended
                if ending == "revoke":
                    await asyncio.to_thread(eventually, lambda: streams_ended(service))
                await asyncio.sleep(0.1)
                if not finishes_writing:
                    await call.write(item(30))  # This makes grpc.aio drop what is unread.
            with suppress(grpc.RpcError):
                while reply := await call.read():
                    replies.append(reply)
            await ended
            return len(replies)

    received = asyncio.run(main())
    assert (received, paid()) == ((30, 30) if finishes_writing else (1, 0))


@sqlite
@pytest.mark.parametrize("ending", ["revoke", "cancel"])
def test_answers_that_never_left_are_not_charged(paying, ending):
    service, key, paid = paying
    padding = "x" * 10_000  # So that few responses fit in the caller's fixed window.
    with grpc.insecure_channel(service.target, [("grpc.http2.bdp_probe", 0)]) as channel:
        replies = ScorerServiceStub(channel).EvaluateStream(
            (item(f"{n}{padding}") for n in range(40)), metadata=tuple(bearer(key).items())
        )
        eventually(lambda: paid() == 40)
        service.revoke() if ending == "revoke" else replies.cancel()
        assert eventually(lambda: paid() < 10 and paid(), within_s=5) > 0
        if ending == "revoke":
            received = []
            error = failure(lambda: [received.append(reply) for reply in replies])
            assert reason_and_field(error)[0] == "UNAUTHENTICATED"
            assert len(received) - paid() in (0, 1)  # One was half sent.


@sqlite
def test_our_own_client_pays_for_what_it_got_when_its_stream_is_ended(paying):
    service, key, paid = paying

    def requests():
        yield from [rpc()] * 3
        eventually(lambda: paid() == 3)
        service.revoke()
        eventually(lambda: streams_ended(service))
        yield rpc()

    with Scorer(target=service.target, api_key=key) as scorer:
        errors = [outcome.exception() for outcome in scorer.session.in_order(requests())]
    assert (errors[:3], errors[3].reason, paid()) == ([None] * 3, "UNAUTHENTICATED", 3)


@sqlite
def test_rows_share_writes_to_the_store_and_each_is_charged_and_logged(
    paying, store, monkeypatch, caplog
):
    service, key, paid = paying
    monkeypatch.setattr("scorer_service.rpc.stream.GATHER_S", 0.3)
    writes, run = [], store.run
    monkeypatch.setattr(store, "run", lambda *a, **k: writes.append(a[1:]) or run(*a, **k))
    with caplog.at_level("INFO", "scorer_requests"):
        replies = list(stream(service, map(item, range(200)), key))
    assert sum(reply.HasField("response") for reply in replies) == paid() == 200
    assert sum(record.name == "scorer_requests" for record in caplog.records) == 200
    assert sum(map(bool, writes)) < 100  # Alone, each would take two.
