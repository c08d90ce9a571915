import json
import re
import stat
import subprocess
from importlib.metadata import version

import httpx
import pytest

from scorer_service.cli import VERBS
from tests.bodies import ROOT, TICKET, decisions
from tests.processes import invoke, scorer, started
from tests.servers import AUTH, KEY, MODEL


def test_a_first_start_makes_a_private_key_and_prints_a_line_that_works(tmp_path):
    with started(tmp_path, "serve", "--model", MODEL) as server:
        curl = server.wait_for(r"(curl .*)\n")
        answer = json.loads(subprocess.check_output(curl, shell=True))
        assert 0 < answer["answers"]["damaged"]["noul"] < 1
        assert server.target.startswith("127.0.0.1:")
        assert server.url.startswith("http://127.0.0.1:")
        server.process.terminate()
        assert server.process.wait(30) == 0

    key_file = tmp_path / "data/api-key"
    key = key_file.read_text().strip()
    assert stat.S_IMODE(key_file.stat().st_mode) == 0o600
    assert str(key_file) in server.output
    assert key not in server.output


def test_the_bridge_runs_alone_and_refuses_a_taken_port(tmp_path, real):
    with started(tmp_path, "bridge", "--upstream", real.target) as bridge:
        response = httpx.post(bridge.url + "/v1/decisions", json=decisions(), headers=dict(AUTH))
        port = httpx.URL(bridge.url).port
        second = scorer(tmp_path, "bridge", "--upstream", real.target, "--port", port)
    assert response.status_code == 200
    assert second.returncode == 1
    assert "already in use" in second.stderr


def test_score_loads_the_model_itself_and_stores_no_key(tmp_path, real):
    result = scorer(
        tmp_path,
        "score",
        ROOT / "examples/ticket.json",
        model=MODEL,
        dtype="float32",
        readout="plain",
    )
    served = real.http.post("/v1/systemone", json=TICKET).json()["answers"]["refund"]["noul"]
    assert json.loads(result.stdout)["answers"]["refund"]["noul"] == pytest.approx(served, abs=1e-4)
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("name", ["SCORER_API_KEY", "NECRO_API_KEY"])
def test_score_asks_the_target_named_in_a_dotenv_saved_on_windows(tmp_path, scripted, name):
    dotenv = f"{name}={KEY}\r\nSCORER_TARGET={scripted.target}\r\nOTHER=1\r\n"
    (tmp_path / ".env").write_bytes(dotenv.encode("utf-8-sig"))
    (tmp_path / "request.json").write_text(json.dumps(decisions()), "utf-8-sig")
    assert json.loads(scorer(tmp_path, "score", "request.json").stdout)["object"] == "decisions"


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"temperature": 0}, "SCORER_TEMPERATURE"),
        ({"api_key": "two words"}, "SCORER_API_KEY"),
        ({"model": "./no/such/folder"}, "could not load the model ./no/such/folder"),
    ],
)
def test_a_bad_setting_is_one_clear_error(tmp_path, settings, words):
    result = scorer(tmp_path, "serve", **settings)
    assert result.returncode == 1
    assert words in result.stderr
    assert "Traceback" not in result.stderr


def test_version_and_help(tmp_path):
    assert scorer(tmp_path, "--version").stdout == f"scorer {version('scorer-service')}\n"
    for verb in VERBS:
        assert f"{verb} [OPTIONS]" in invoke(tmp_path, verb, "--help").stdout


def test_a_long_state_is_refused_with_its_count(scripted):
    refused = scripted.http.post("/v1/decisions", json=decisions(input="word " * 20_000))
    assert re.search(r"has 20\d\d\d tokens", refused.json()["message"])
