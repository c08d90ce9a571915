import asyncio
import contextlib
import gc
import gzip
import json
import logging
import math
import queue
import socket
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import httpx
import numpy as np
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_status import rpc_status

from rest_bridge import app
from scorer_service.intake.collector import without_collecting
from scorer_service.intake.turns import Turns
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.rpc import handlers
from scorer_service.service import pipeline, readiness
from scorer_service.service.evaluator import Evaluator
from tests.bodies import TICKET, decisions, rpc, system_one
from tests.processes import invoke, started
from tests.servers import AUTH, KEY, bearer, eventually, failure, reason_and_field

PATH = "/v1/systemone"


def flood(service, count, request):
    return [service.stub.Evaluate.future(request, metadata=AUTH) for _ in range(count)]


def is_serving(service):
    with grpc.insecure_channel(service.target) as channel:
        standard = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    return standard.status == standard.SERVING, service.http.get("/health").status_code == 200


@pytest.mark.parametrize("limit", [{"queue_tokens": 11_600}, {"queue_bytes": 105_000}])
def test_at_ten_times_capacity_the_excess_is_refused_and_the_rest_finishes(start, limit):
    service, request = start(**limit), rpc(state={"text": "word " * 1000})
    service.engine.open.clear()
    calls = flood(service, 100, request)
    eventually(lambda: sum(call.done() for call in calls) == 90)  # While the engine stands still.
    assert {reason_and_field(call.exception())[0] for call in calls if call.done()} == {
        "OVERLOADED"
    }
    refused = service.http.post(PATH, json=system_one(state="word " * 1000))
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")

    tracemalloc.start()
    assert all(call.exception() for _ in range(4) for call in flood(service, 100, request))
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 400 * request.ByteSize() / 4

    service.engine.open.set()
    assert sum(call.exception() is None for call in calls) == 10
    assert service.metric("scorer_tokens_queued") == 0


def test_each_of_5000_calls_is_served_or_told_when_to_retry(start, monkeypatch):
    service, read_call, sent = start(queue_bytes=105_000), handlers.read_call, threading.Event()

    def once_all_are_sent(*arguments):
        """Stalls the event loop, so that the calls pile up inside gRPC."""
        sent.wait(30)
        return read_call(*arguments)

    monkeypatch.setattr(handlers, "read_call", once_all_are_sent)
    calls = flood(service, 5000, rpc())
    time.sleep(0.5)
    sent.set()
    errors = [error for call in calls if (error := call.exception())]
    assert 0 < len(errors) < len(calls)
    assert {error.code() for error in errors} == {grpc.StatusCode.RESOURCE_EXHAUSTED}
    for error in errors:
        assert reason_and_field(error)[0] == "OVERLOADED"
        assert rpc_status.from_call(error).details[-1].Is(error_details_pb2.RetryInfo.DESCRIPTOR)


@pytest.mark.parametrize("store_settings", ["sqlite"], indirect=True)
@pytest.mark.parametrize("transport", ["json", "grpc"])
def test_one_keys_costly_requests_do_not_queue_ahead_of_anothers(
    tmp_path, store, store_settings, start, transport
):
    poor = invoke(tmp_path, "keys", "add", "poor", "--credit", 0, **store_settings).stdout.strip()
    service, lists = start(store), "[" + ",".join(["[" * 60 + "]" * 60] * 8000) + "]"
    body = gzip.compress(json.dumps(system_one(state="?")).replace('"?"', lists).encode())

    def send_costly():
        if transport == "grpc":
            return reason_and_field(failure(service.evaluate, rpc(state={"json": lists}), poor))[0]
        headers = bearer(poor) | {"Content-Encoding": "gzip"}
        return service.http.post(PATH, content=body, headers=headers).json()["detail"][0]["type"]

    with ThreadPoolExecutor(8) as pool:
        costly = [pool.submit(send_costly) for _ in range(8)]
        eventually(lambda: any(call.done() for call in costly))
        large = system_one(state=" internationally" * 2500)
        assert service.http.post(PATH, json=large).status_code == 200
        assert sum(call.done() for call in costly) <= 4
    assert {call.result() for call in costly} <= {"TOO_MANY_TOKENS", "max_tokens_exceeded"}


def test_a_key_rests_after_a_costly_job_even_if_its_caller_left():
    order, begun = [], threading.Event()

    def costly():
        begun.set()
        until = time.thread_time() + 0.2
        while time.thread_time() < until:
            pass
        order.append("costly")

    async def take_turns():
        turns = Turns()
        left = asyncio.create_task(turns.run("a", costly))
        await asyncio.to_thread(begun.wait)
        left.cancel()
        again = asyncio.create_task(turns.run("a", lambda: order.append("again")))
        for _ in range(3):
            await turns.run("b", lambda: order.append("other"))
        await again

    asyncio.run(take_turns())
    assert order == ["costly", "other", "other", "other", "again"]


def test_the_collector_resumes_when_the_last_job_ends_however_it_ends():
    def outer():
        without_collecting(list)
        raise ValueError(gc.isenabled())

    with pytest.raises(ValueError, match="False"):
        without_collecting(outer)
    eventually(gc.isenabled)


@pytest.mark.parametrize("secret", ["the-secret-of-the-scorer", None])
def test_rejected_stamps_are_counted_and_logged_once(start, caplog, secret):
    service, wrong = start(proxy_secret=secret), ("x-scorer-call", "the-secret-of-the-proxy:zebra")
    service.evaluate(rpc())
    if secret:  # A caller's own stamp beside the proxy's does no harm.
        service.evaluate(rpc(), metadata=[wrong, ("x-scorer-call", f"{secret}:1")])
    assert "SCORER_PROXY_SECRET" not in caplog.text
    service.evaluate(rpc(), metadata=[wrong])
    service.http.post(PATH, json=system_one(), headers=[wrong])
    assert service.metric("scorer_rejected_stamps_total") == 2
    assert caplog.text.count("SCORER_PROXY_SECRET") == 1
    assert not any(word in caplog.text for word in ("the-secret", "zebra"))


def test_requests_larger_than_the_queue_run_and_leave_room_for_short_ones(start):
    service = start(queue_tokens=500)
    service.engine.open.clear()
    calls = flood(service, 2, rpc(state={"text": "word " * 5000})) + flood(service, 1, rpc())
    eventually(lambda: len(service.engine.prompts) == 3)
    service.engine.open.set()
    assert all(call.result().answers for call in calls)


def test_the_bridge_bounds_the_large_bodies_that_it_holds(start, monkeypatch):
    monkeypatch.setattr(app, "MAX_HELD_BYTES", 250_000)
    service, large = start(), json.dumps(system_one()).ljust(100_000)
    service.engine.open.clear()
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(service.http.post, PATH, content=large) for _ in range(2)]
        eventually(lambda: len(service.engine.prompts) == 2)
        assert service.http.post(PATH, content=large).status_code == 429
        service.engine.open.set()
    assert [response.result().status_code for response in held] == [200, 200]
    assert service.http.post(PATH, content=large).status_code == 200


def upload(url, *headers):
    """A connection that has sent a request's head."""
    client = socket.create_connection(("127.0.0.1", httpx.URL(url).port), 20)
    head = [f"POST {PATH} HTTP/1.1", "Host: x", f"Authorization: Bearer {KEY}", *headers]
    client.sendall("\r\n".join([*head, "", ""]).encode())
    return client


def test_uploads_of_unknown_length_hold_only_what_has_arrived(start):
    service = start()
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            stack.enter_context(upload(service.url, "Transfer-Encoding: chunked"))
        large = json.dumps(system_one()).ljust(100_000).encode()
        assert service.http.post(PATH, content=iter([large])).status_code == 200


def test_a_stopping_bridge_finishes_an_upload_that_is_under_way(scripted, tmp_path):
    body = json.dumps(system_one()).encode()
    with (
        started(tmp_path, "bridge", "--upstream", scripted.target) as bridge,
        upload(bridge.url, f"Content-Length: {len(body)}", "Expect: 100-continue") as client,
    ):
        assert b" 100 " in client.recv(100)
        bridge.process.terminate()
        time.sleep(0.5)
        client.sendall(body)
        assert b" 200 " in client.recv(100)
        assert bridge.process.wait(20) == 0


@pytest.mark.parametrize("field", ["state", "questions[0]"])
def test_a_huge_text_is_refused_after_a_small_part_is_tokenised(scripted, monkeypatch, field):
    sizes, parts, huge = [], ChatTokenizer.parts, {"text": "3.14 " * 400_000}

    def counted(self, texts):
        sizes.extend(map(len, texts))
        return parts(self, texts)

    monkeypatch.setattr(ChatTokenizer, "parts", counted)
    request = rpc(state=huge) if field == "state" else rpc({"yes_no": {"yes": huge}})
    assert reason_and_field(failure(scripted.evaluate, request)) == ("TOO_MANY_TOKENS", field)
    assert sum(sizes) < 100_000


def test_a_long_text_of_few_tokens_is_not_taken_for_a_huge_one(scripted):
    assert scripted.evaluate(rpc(state={"text": " internationally" * 7900})).answers


def test_an_engine_that_hangs_turns_red_though_callers_give_up_first(start, monkeypatch):
    monkeypatch.setattr(pipeline, "SILENCE_S", 0)
    monkeypatch.setattr(readiness, "PROBE_TIMEOUT_S", 0.1)
    service = start()
    service.engine.broken = True
    service.engine.open.clear()
    failure(service.evaluate, rpc(), timeout=1)
    eventually(lambda: is_serving(service) == (False, False))


def test_the_deadline_gives_504_and_frees_the_engine(start):
    service = start(timeout_s=0.3)
    service.engine.open.clear()
    assert service.http.post(PATH, json=system_one()).status_code == 504
    assert service.http.post("/v1/decisions", json=decisions()).status_code == 504
    assert failure(service.evaluate, rpc(), timeout=0.1).code() is grpc.StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: service.engine.cancelled == len(service.engine.prompts) >= 2)


def test_a_stalled_upload_times_out(start):
    service = start(upload_timeout_s=0.2)
    with upload(service.url, "Content-Length: 100") as client:
        assert b" 408 " in client.recv(100)
    never = queue.SimpleQueue()
    with grpc.insecure_channel(service.target) as channel:
        call = channel.stream_unary("/scorer_service.v1.ScorerService/Evaluate")
        assert reason_and_field(failure(call, iter(never.get, None)))[0] == "UNAUTHENTICATED"
        call = partial(call, metadata=AUTH)
        assert reason_and_field(failure(call, iter(never.get, None)))[0] == "UPLOAD_TIMEOUT"
        never.put(None)
        never.put(None)
        assert reason_and_field(failure(call, iter([])))[0] == "INVALID_REQUEST"


def test_a_wrong_key_causes_no_tokenising(scripted, monkeypatch):
    planned = []
    monkeypatch.setattr(Evaluator, "plan", lambda *arguments: planned.append(arguments))
    assert scripted.http.post(PATH, json=system_one(), headers=bearer("no")).status_code == 401
    assert failure(scripted.evaluate, rpc(), "no").code() is grpc.StatusCode.UNAUTHENTICATED
    assert not planned


def test_one_bad_request_leaves_the_server_healthy(start):
    service = start()
    service.engine.scores = lambda prompt: [math.nan if len(prompt.token_ids) > 500 else -1, -2]
    assert service.http.post(PATH, json=system_one(state="word " * 500)).status_code == 500
    assert service.http.post(PATH, json=system_one()).status_code == 200
    assert is_serving(service) == (True, True)


@pytest.mark.parametrize("fault", [lambda prompt: 1 / 0, lambda prompt: [math.nan, 0]])
def test_a_broken_engine_is_red_until_a_forward_pass_succeeds(start, fault):
    service = start()
    service.engine.broken, service.engine.scores = True, fault
    assert service.http.post(PATH, json=system_one()).status_code == 500
    eventually(lambda: is_serving(service) == (False, False))
    refused = service.http.post(PATH, json=system_one())
    assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
    assert len(set(service.engine.namespaces) - {"probe"}) == 1
    assert sum(name != "probe" for name in service.engine.namespaces) == 1

    service.engine.scores = lambda prompt: [-1, -2]
    eventually(lambda: is_serving(service) == (True, True))
    assert service.http.post(PATH, json=system_one()).status_code == 200


def test_each_request_has_one_log_line_with_its_id_and_none_of_its_text(real, caplog):
    caplog.set_level(logging.INFO, "scorer_requests")
    body = TICKET | {"state": "zebra " * 40}
    real.http.post(PATH, json=body, headers={"X-Request-Id": "good"})
    real.http.post(PATH, json=body | {"zebra": 1}, headers={"X-Request-Id": "bad-shape"})
    real.http.post(PATH, json=body | {"model": "zebra"}, headers={"X-Request-Id": "bad-model"})
    _, call = real.stub.Evaluate.with_call(rpc(), metadata=AUTH)
    made_id = dict(call.trailing_metadata())["x-request-id"]
    lines = [json.loads(r.message) for r in caplog.records if r.name == "scorer_requests"]
    assert [(line["request_id"], line["status"]) for line in lines] == [
        ("good", "OK"),
        ("bad-shape", "INVALID_REQUEST"),
        ("bad-model", "UNKNOWN_MODEL"),
        (made_id, "OK"),
    ]
    assert 40 < lines[0]["computed_tokens"] < lines[0]["input_tokens"]
    assert 0 < lines[0]["compute_ms"] < lines[0]["total_ms"]
    assert not any(word in caplog.text + real.http.get("/metrics").text for word in ("zebra", KEY))


def test_metrics_count_what_happened(real):
    names = (
        "tokens_requested_total",
        "tokens_computed_total",
        "batch_tokens_sum",
        "cache_hits_total",
    )
    names += "answers_total", "queue_seconds_count", "compute_seconds_count"

    def read():
        counts = [real.metric(f"scorer_{name}") for name in names]
        return np.array(
            [*counts, real.metric("scorer_requests_total", method="Evaluate", status="OK")]
        )

    before, request = read(), rpc(state={"text": "giraffe " * 50})
    usage = real.evaluate(request).usage.input_tokens
    real.evaluate(request)
    requested, computed, batched, hits, *counts = read() - before
    assert (requested, batched, hits, counts) == (2 * usage, computed, 1, [2, 2, 2, 2])
    assert 50 < computed < requested / 2 + 50


def test_low_label_mass_is_counted_and_labels_are_bounded(start):
    service = start()
    for log_prob in (-0.7, -9):
        service.engine.scores = lambda prompt, value=log_prob: [value, value]
        service.evaluate(rpc())
    service.http.get("/made-up")
    assert service.metric("scorer_low_label_mass_total") == 1
    assert "made-up" not in service.http.get("/metrics").text
