"""What both JSON formats share: bodies, keys, request ids and faults."""

import gzip
import json
import math
import socket
import subprocess
import sys
import zlib

import httpx
import pytest

from rest_bridge.app import FORMATS
from rest_bridge.compression import zstd
from scorer_service.errors import Reason, ScorerError
from tests.bodies import decisions, system_one
from tests.servers import AUTH, KEY, MODEL, bridge_to, eventually, in_background

LIMIT = 2 * 2**20
BODIES = {"/v1/systemone": system_one(), "/v1/decisions": decisions()}
INVALID = {"/v1/systemone": 422, "/v1/decisions": 400}


@pytest.fixture(params=list(BODIES))
def path(request):
    return request.param


def encoded(path):
    return json.dumps(BODIES[path]).encode()


def with_state(path, text):
    return encoded(path).replace(b'"The bus is late."', text)


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [
        ("gzip", gzip.compress),
        ("zstd", zstd.compress),
        ("deflate", zlib.compress),
        ("gzip", lambda data: b"".join(gzip.compress(bytes([byte])) for byte in data)),
        ("zstd", lambda data: zstd.compress(b"") * 1023 + zstd.compress(data.ljust(LIMIT))),
        ("identity", lambda data: b"\xef\xbb\xbf" + data),
        ("identity", lambda data: data.ljust(LIMIT)),
    ],
)
def test_bodies_that_are_read(scripted, path, encoding, encode):
    headers = {"Content-Encoding": encoding}
    response = scripted.http.post(path, content=encode(encoded(path)), headers=headers)
    assert response.json() == scripted.http.post(path, json=BODIES[path]).raise_for_status().json()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"a": 1, "a": 2}', 'duplicate key \\"a\\"'),
        (b"[NaN]", "not valid JSON"),
        (b"[1e999]", "too large"),
        (b'[[], {"a": -1e999}]', "too large"),
        (b"[" + b"9" * 5000 + b"]", "out of range"),
        (b'"\\ud800"', "not valid JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[" * 64 + b"1" + b"]" * 64, "limit is 64"),
        (b"[" * 5000 + b"]" * 5000, "limit is 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_json_names_the_cause(scripted, path, state, words):
    response = scripted.http.post(path, content=with_state(path, state))
    assert response.status_code == INVALID[path]
    assert words in response.text


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [("gzip", gzip.compress), ("zstd", zstd.compress), ("deflate", zlib.compress)],
)
def test_a_body_of_countless_frames_or_half_a_frame_is_refused(scripted, path, encoding, encode):
    whole, headers = encode(encoded(path)), {"Content-Encoding": encoding}
    for content, words in ((encode(b"") * 100_000 + whole, "1024"), (whole[:-2], "not complete")):
        response = scripted.http.post(path, content=content, headers=headers)
        assert response.status_code == INVALID[path]
        assert words in response.text


def test_64_levels_are_allowed(scripted, path):
    body = with_state(path, b"[" * 63 + b"1" + b"]" * 63)
    assert scripted.http.post(path, content=body).status_code == 200


@pytest.mark.parametrize(
    ("content", "headers", "words"),
    [
        (b"[]", {}, "JSON object"),
        (b"{}", {"Content-Encoding": "br"}, "Content-Encoding"),
        (b"{}", {"Content-Encoding": "gzip"}, "gzip"),
        (b"{}", {"Content-Encoding": "zstd"}, "zstd"),
        (b"--x--", {"Content-Type": "multipart/form-data; boundary=x"}, "text only"),
    ],
)
def test_unreadable_bodies_get_json_errors(scripted, path, content, headers, words):
    response = scripted.http.post(path, content=content, headers=headers)
    assert response.status_code == INVALID[path]
    assert words in json.dumps(response.json())


@pytest.mark.parametrize("how", ["declared", "chunked", "compressed"])
def test_an_oversized_body_never_reaches_the_scorer(scripted, path, how):
    data = encoded(path).ljust(LIMIT + 1)
    options = {
        "declared": {"content": data * 2},
        "chunked": {"content": iter([data])},
        "compressed": {
            "content": zstd.compress(data * 50),
            "headers": {"Content-Encoding": "zstd"},
        },
    }
    response = scripted.http.post(path, **options[how])
    assert response.status_code == {"/v1/systemone": 422, "/v1/decisions": 413}[path]
    assert str(LIMIT) in response.text
    assert not scripted.engine.prompts


@pytest.mark.parametrize("header", [None, b"Bearer wrong", b"Bearer caf\xe9"])
@pytest.mark.parametrize("valid", [True, False])
def test_a_wrong_key_is_401_whatever_the_body(scripted, path, header, valid):
    headers = {"Authorization": header} if header else {}
    response = httpx.post(scripted.url + path, json=BODIES[path] if valid else {}, headers=headers)
    assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_models_needs_a_key_and_health_does_not(real):
    assert httpx.get(real.url + "/health").json() == {"status": "ok", "model": MODEL}
    assert httpx.get(real.url + "/v1/models").status_code == 401
    [model] = real.http.get("/v1/models").json()["models"]
    assert (model["name"], set(model)) == (MODEL, {"name", "description", "release_date"})


def test_every_response_has_a_request_id(scripted, path):
    http = scripted.http
    responses = [
        http.post(path, json=BODIES[path]),
        http.post(path),
        http.get(path),
        http.get("/x"),
    ]
    assert [r.status_code for r in responses] == [200, INVALID[path], 405, 404]
    assert all(r.headers["x-request-id"] == r.headers["x-typesafe-request-id"] for r in responses)
    assert len({r.headers["x-request-id"] for r in responses}) == 4
    for given, kept in (("trace-1", True), ("two words", False)):
        echoed = http.get("/health", headers={"X-Request-Id": given}).headers["x-request-id"]
        assert (echoed == given) is kept


@pytest.mark.parametrize(
    ("fault", "statuses", "retry_after"),
    [
        (ScorerError(Reason.OUT_OF_MEMORY, "full", retry_after_s=5), (529, 503), "5"),
        (ScorerError(Reason.OVERLOADED, "busy", retry_after_s=0.2), (429, 429), "1"),
        (RuntimeError(), (500, 502), None),
        (None, (500, 502), None),
    ],
)
def test_faults_get_each_formats_status(scripted, fault, statuses, retry_after):
    scripted.engine.scores = lambda prompt: [math.nan, 0.0]
    if fault:
        scripted.engine.fail_with(fault)
    responses = [scripted.http.post(path, json=body) for path, body in BODIES.items()]
    assert tuple(response.status_code for response in responses) == statuses
    assert {response.headers.get("Retry-After") for response in responses} == {retry_after}


def test_without_a_scorer_the_bridge_answers_503(path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with in_background(bridge_to(f"127.0.0.1:{closed.getsockname()[1]}")) as url:
            response = httpx.post(url + path, json=BODIES[path], headers=dict(AUTH))
            assert httpx.get(url + "/health").status_code == 503
    assert (response.status_code, response.headers["Retry-After"]) == (503, "1")


def test_a_client_that_leaves_cancels_its_work(scripted, path):
    scripted.engine.delay_s = 60
    with socket.create_connection(("127.0.0.1", httpx.URL(scripted.url).port)) as client:
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: {AUTH[0][1]}\r\n"
        client.sendall(
            f"{head}Content-Length: {len(encoded(path))}\r\n\r\n".encode() + encoded(path)
        )
        eventually(lambda: scripted.engine.prompts)
    assert eventually(lambda: scripted.engine.cancelled) == 1


def test_each_format_has_a_status_for_every_reason():
    assert all(set(Reason) <= set(format_.STATUSES) for format_ in FORMATS.values())


def imported_by(module):
    code = f"import sys, {module}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_the_command_starts_without_torch():
    assert not {"torch", "transformers"} & set(imported_by("scorer_service.cli"))


@pytest.mark.parametrize(
    "question",
    [
        {"type": "score", "criteria": [1] * 100_000},
        {"type": "choice", "criteria": dict.fromkeys(map(str, range(100_000)), 1)},
        {"type": "noul"} | dict.fromkeys(map(str, range(100_000))),
    ],
)
def test_a_body_full_of_faults_yields_one_error(scripted, question):
    body = system_one(questions={"q": question, "r": "also wrong"})
    assert len(scripted.http.post("/v1/systemone", json=body).json()["detail"]) == 1


def test_a_malformed_header_keeps_the_key_out_of_the_log(scripted, caplog):
    with socket.create_connection(("127.0.0.1", httpx.URL(scripted.url).port)) as client:
        client.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)
    assert "BadHttpMessage" in caplog.text
    assert KEY not in caplog.text
