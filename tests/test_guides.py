"""The three guides, run from their own code blocks, and the manual's links."""

import json
import re
import shlex
import shutil
import subprocess

import pandas as pd
import pytest

from scorer_service.models import loading
from scorer_service.models.loaded import LoadedModel
from scorer_service.models.source import ModelSource
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.bodies import ROOT
from tests.processes import invoke
from tests.servers import KEY, MODEL, ScriptedEngine, altered, eventually, running

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]


def blocks(guide, language):
    page = (ROOT / f"docs/{guide}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for name in ("support", "grading"):
        shutil.copytree(ROOT / "examples" / name, tmp_path / "examples" / name)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_python(checkout, real, monkeypatch):
    """Runs a guide against the real model's server, and returns its variables."""
    monkeypatch.setenv("SCORER_TARGET", real.target)
    monkeypatch.setenv("SCORER_API_KEY", KEY)

    def run(guide):
        exec("\n".join(blocks(guide, "python")), names := {})
        return names

    return run


@pytest.fixture
def real_encoder(blending, monkeypatch):
    """The language model is scripted to have no opinion, so only the encoder can be right."""
    engine, encoder = ScriptedEngine(), blending.evaluator.readouts.encoder
    readouts, source = altered(blending, engine=engine).evaluator.readouts, ModelSource(MODEL, "m")
    loaded = LoadedModel(source, readouts, engine, blending.basis, "d", 2**18, "a script")

    async def stay_open():
        """Other tests share the encoder."""

    monkeypatch.setattr(loading, "load", lambda *_: loaded)
    monkeypatch.setattr(loading, "load_encoder", lambda *_: encoder)
    monkeypatch.setattr(encoder, "engine", encoder.engine)  # Restored after `fit` has wrapped it.
    monkeypatch.setattr(encoder.engine, "aclose", stay_open)


@pytest.mark.usefixtures("real_encoder")
def test_routing(checkout):
    set_up, sample, fit, curl, sample_again, fit_again, compare = blocks("routing", "sh")
    (checkout / ".venv/bin").mkdir(parents=True)
    (checkout / ".venv/bin/activate").touch()
    truth = pd.read_csv("examples/support/messages.csv", index_col="text")["team"]

    def shell(code):
        return subprocess.check_output(["bash", "-ec", code], text=True, timeout=60)

    questions, fits = shell(f"{set_up}echo $QUESTIONS $SCORER_FITS").split()

    def scorer(block):
        output = ""
        for line in block.replace("$QUESTIONS", questions).splitlines():
            result = invoke(checkout, *shlex.split(line)[1:], model=MODEL, fits=fits)
            assert result.exit_code == 0, result.output
            output += result.output
        return " ".join(output.split())

    def correct(path):
        rows = pd.read_csv(path)
        rows.assign(team_answer=rows["text"].map(truth)).to_csv(path, index=False)

    scorer(sample)
    correct("first.csv")
    assert "team@1 is live" in scorer(fit)
    with running(load_model(Settings(model=MODEL, fits=fits)), owned=True) as service:

        def answer():
            command = curl.replace("http://127.0.0.1:8000", service.url).replace("$KEY", KEY)
            return json.loads(shell(command))["answers"]["team"]

        assert answer().items() >= {"choice": "billing", "version": 1}.items()
        assert "20 doubtful" in scorer(sample_again)
        correct("second.csv")
        assert "team@2 is live" in scorer(fit_again)
        eventually(lambda: answer()["version"] == 2)
        rows, accuracy = re.search(r"rows . (\d+) .*? (0\.\d+|1\.0+) ", scorer(compare)).groups()
        assert (int(rows), float(accuracy) > 0.7) == (40, True)  # The other 60 were fitted on.
        eventually(lambda: answer()["version"] == 1)


def test_moderating(run_python, capsys):
    assert run_python("moderating")["answer"].span == (3, 4)
    assert "Show a moderator: ['Rex: Pick Ben again" in capsys.readouterr().out


def test_grading(run_python):
    names = run_python("grading")
    graded, report = names["graded"], names["report"]["grade"]
    levels = graded["grade"].map(names["rubric"]["grade"]["criteria"].index)
    error = (graded["grade_score"] - levels).abs().mean()
    assert (report.rows, report.score_mae) == (9, pytest.approx(error, abs=1e-3))
    assert report.rank_correlation > 0.3


def anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    titles = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
