"""Each program in examples/clients, run as its reader would run it."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from scorer_service.errors import Reason, ScorerError
from tests.bodies import ROOT, system_one
from tests.programs import program
from tests.servers import KEY

PROGRAMS = sorted(p.name for p in (ROOT / "examples/clients").glob("*.*") if p.suffix != ".json")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy with stubs of its own, generated as docs/clients.md says."""
    root = tmp_path_factory.mktemp("clients")
    shutil.copytree(ROOT / "proto", root / "proto")
    copy = shutil.copytree(ROOT / "examples/clients", root / "examples/clients")
    outputs = [f"--{kind}_out={copy}" for kind in ("python", "pyi", "grpc_python")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs]
    subprocess.run([*command, "proto/scorer_service/v1/scorer.proto"], cwd=root, check=True)
    (copy / "scorer_service/__init__.py").touch()  # Else the installed package would win.
    return copy


def run(folder, name, service, key):
    if name.endswith(".mjs") and not (folder / "node_modules").exists():
        install = [program("npm"), "install", "--no-audit", "--no-fund", "--ignore-scripts"]
        subprocess.run(install, cwd=folder, check=True)
    if name == "grpcurl.sh":
        program("grpcurl")
    runner = {"py": sys.executable, "mjs": "node", "sh": "sh"}[name.rpartition(".")[2]]
    given = {"SCORER_TARGET": service.target, "SCORER_URL": service.url, "SCORER_API_KEY": key}
    return subprocess.run(
        [runner, name], cwd=folder, env=os.environ | given, capture_output=True, text=True
    )


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_client_prints_the_servers_answer(folder, real, name):
    question = {
        "type": "choice",
        "instructions": "Which team?",
        "criteria": {"billing": None, "technical": None},
    }
    body = system_one(question, state="I was charged twice.")
    expected = real.http.post("/v1/systemone", json=body).json()["answers"]["q"]
    result = run(folder, name, real, KEY)
    assert result.returncode == 0, result.stderr
    assert expected["choice"] in result.stdout
    numbers = [float(number) for number in re.findall(r"0\.\d+", result.stdout)]
    assert pytest.approx(expected["confidence"], abs=1e-4) in numbers


@pytest.mark.parametrize("name", ["grpc_blocking.py", "grpc_asyncio.py"])
def test_the_python_clients_retry_and_name_the_reason(folder, start, name):
    service = start()
    faults = iter([ScorerError(Reason.UNAVAILABLE, "soon")] * 2)

    def scores(prompt):
        raise next(faults, ScorerError(Reason.OUT_OF_MEMORY, "full"))

    service.engine.scores = scores
    assert "OUT_OF_MEMORY: full" in run(folder, name, service, KEY).stderr


@pytest.mark.parametrize(
    ("language", "file"),
    [("go", "scorer.pb.go"), ("java", "EvaluateRequest.java"), ("csharp", "Scorer.cs")],
)
def test_stubs_generate_in_other_languages(tmp_path, language, file):
    command = [program("protoc"), "-Iproto", f"--{language}_out={tmp_path}"]
    subprocess.run([*command, "scorer_service/v1/scorer.proto"], cwd=ROOT, check=True)
    assert list(tmp_path.rglob(file))


def test_the_readmes_pandas_example(real):
    [code] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    env = os.environ | {"SCORER_TARGET": real.target, "SCORER_API_KEY": KEY}
    check = "\nassert 'torch' not in __import__('sys').modules"
    output = subprocess.check_output([sys.executable, "-c", code + check], env=env, text=True)
    assert ("team_answer" in output, len(code.splitlines())) == (True, 10)
