import json
import os
import subprocess

import pytest

from tests.bodies import ROOT
from tests.programs import program

SECRETS = {"POSTGRES_PASSWORD": "for the test", "SCORER_PROXY_SECRET": "also-only-for-the-test"}


def config(secrets, *more):
    command = [
        program("docker-compose"),
        "-f",
        ROOT / "deploy/compose.yaml",
        "--env-file",
        os.devnull,
    ]
    command += [*more, "config", "--format", "json"]
    return subprocess.run(command, env=secrets, capture_output=True, text=True)


def test_only_envoy_is_published_and_it_knows_each_service():
    services = json.loads(config(SECRETS).stdout)["services"]
    published = [(name, p["host_ip"]) for name, s in services.items() for p in s.get("ports", [])]
    assert published == [("envoy", "127.0.0.1")]
    proxy = (ROOT / "deploy/envoy.yaml").read_text()
    assert all(f"address: {name}," in proxy for name in services.keys() - {"envoy", "postgres"})


@pytest.mark.parametrize("missing", SECRETS)
def test_no_secret_has_a_default(missing):
    result = config({name: value for name, value in SECRETS.items() if name != missing})
    assert result.returncode
    assert missing in result.stderr


def test_the_gpu_override_gives_each_scorer_a_card_and_the_token():
    result = config(SECRETS | {"HF_TOKEN": "mine"}, "-f", ROOT / "deploy/compose.gpu.yaml")
    services = json.loads(result.stdout)["services"]
    for card, scorer in enumerate([services["scorer-1"], services["scorer-2"]]):
        [device] = scorer["deploy"]["resources"]["reservations"]["devices"]
        assert (device["device_ids"], scorer["environment"]["HF_TOKEN"]) == ([str(card)], "mine")
        assert scorer["build"]["args"] == {"EXTRA": "cuda"}


@pytest.mark.parametrize("more", [(), ("-f", ROOT / "deploy/compose.gpu.yaml")])
def test_the_fits_override_mounts_the_folder_where_each_scorer_looks(tmp_path, more):
    files = (*more, "-f", ROOT / "deploy/compose.fits.yaml")
    assert "SCORER_FITS" in config(SECRETS, *files).stderr
    folder = str(tmp_path / "my fits")
    given = SECRETS | {"SCORER_FITS": folder, "SCORER_MODEL": "mine", "SCORER_DTYPE": "int8"}
    services = json.loads(config(given, *files).stdout)["services"]
    for scorer in (services["scorer-1"], services["scorer-2"]):
        mounts, settings = {v["target"]: v for v in scorer["volumes"]}, scorer["environment"]
        fits = mounts.pop(settings["SCORER_FITS"])
        assert (fits["source"], fits["read_only"]) == (folder, True)
        assert mounts.keys() == {"/models", "/data"}
        assert (settings["SCORER_MODEL"], settings["SCORER_DTYPE"]) == ("mine", "int8")
