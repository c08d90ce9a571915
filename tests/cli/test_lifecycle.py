"""Signals, restarts and TLS, on real processes."""

import json
import ssl
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import trustme

from benchmarks.processes import free_port
from scorer_service.v1 import scorer_pb2 as pb
from scorer_service.v1.scorer_pb2_grpc import ScorerServiceStub
from tests.bodies import rpc, system_one
from tests.processes import invoke, scorer, started
from tests.servers import AUTH, KEY, MODEL, bearer, clients, eventually, failure

PATH = "/v1/systemone"
SLOW = system_one(state="zebra " * 1200)


def test_kill_restart_and_drain(tmp_path):
    key = invoke(tmp_path, "keys", "add", "team", "--credit", 10_000).stdout.strip()
    port = free_port()
    settings = {"model": MODEL, "encoder": "none"}
    settings |= {"grpc_port": port, "lease_s": 1, "metrics_port": 0}

    def balance():
        [listed] = json.loads(invoke(tmp_path, "keys", "list", "--json").stdout)
        return listed["credit"], listed["reserved"]

    with (
        started(tmp_path, "bridge", "--upstream", f"127.0.0.1:{port}") as bridge,
        clients(f"127.0.0.1:{port}", bridge.url) as service,
        ThreadPoolExecutor() as pool,
    ):
        service.http.headers = bearer(key)
        with started(tmp_path, "serve", "--no-rest", **settings) as first:
            metrics = httpx.get(first.wait_for(r"Metrics on (\S+)\n")).text
            assert "scorer_serving 1.0" in metrics
            eventually(lambda: service.http.get("/health").is_success)
            lost = pool.submit(service.http.post, PATH, json=SLOW)
            eventually(lambda: balance()[1])
            first.process.kill()
        assert lost.result().status_code == 503
        eventually(lambda: balance() == (10_000, 0))

        with started(tmp_path, "serve", **settings) as second:
            own_url = second.url
            eventually(lambda: service.http.get("/health").is_success)
            drained = pool.submit(
                httpx.post, own_url + PATH, json=SLOW, headers=bearer(key), timeout=120
            )
            eventually(lambda: balance()[1])
            second.process.terminate()
            eventually(lambda: httpx.get(own_url + "/health").status_code == 503)
            assert service.http.post(PATH, json=system_one()).status_code == 503
            usage = drained.result().json()["usage"]["input_tokens"]
            assert second.process.wait(60) == 0
        bridge.process.terminate()
        assert bridge.process.wait(60) == 0

    assert balance() == (10_000 - usage, 0)
    request_id = drained.result().headers["X-Request-Id"]
    assert [line["request_id"] for line in second.requests_logged].count(request_id) == 1
    assert [line["http_status"] for line in bridge.requests_logged] == [503, 503]
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert not any(secret.encode() in written for secret in ("zebra", "Is it late", key))


def test_tls_on_both_listeners_and_from_bridge_to_scorer(tmp_path, small_checkpoint):
    authority, files = trustme.CA(), {n: tmp_path / n for n in ("tls_cert", "tls_key", "tls_ca")}
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(files["tls_cert"])
    issued.private_key_pem.write_to_path(files["tls_key"])
    authority.cert_pem.write_to_path(files["tls_ca"])
    trustme.CA().cert_pem.write_to_path(tmp_path / "stranger")
    trusting = ssl.create_default_context(cafile=files["tls_ca"])

    def ask(url):
        return httpx.post(
            url + PATH, json=system_one(), headers=dict(AUTH), verify=trusting, timeout=60
        )

    settings = {"model": small_checkpoint, "encoder": "none", "api_key": KEY}
    with started(tmp_path, "serve", **settings, **files) as server:
        assert server.url.startswith("https://")
        assert ask(server.url).status_code == 200
        credentials = grpc.ssl_channel_credentials(files["tls_ca"].read_bytes())
        with grpc.secure_channel(server.target, credentials) as channel:
            assert ScorerServiceStub(channel).Evaluate(rpc(), metadata=AUTH).answers
        with grpc.insecure_channel(server.target) as channel:
            plain = failure(ScorerServiceStub(channel).Health, pb.HealthRequest())
            assert plain.code() is grpc.StatusCode.UNAVAILABLE
        for trusted, status in ((files["tls_ca"], 200), (tmp_path / "stranger", 503)):
            given = files | {"tls_ca": trusted}
            with started(tmp_path, "bridge", "--upstream", server.target, **given) as bridge:
                assert ask(bridge.url).status_code == status
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tls_cert": "cert.pem"}, "needs both"),
        ({"tls_cert": "cert.pem", "tls_key": "key.pem"}, "No such file"),
        ({"database_url": "mysql://u:hunter2@127.0.0.1/x"}, "must be postgresql://"),
        ({"proxy_secret": "hunter2"}, "SCORER_PROXY_SECRET"),
    ],
)
def test_bad_settings_stop_the_start_before_the_model_loads(tmp_path, settings, words):
    result = scorer(tmp_path, "serve", **settings)
    assert result.returncode == 1
    assert words in result.stderr
    assert "hunter2" not in result.stderr
