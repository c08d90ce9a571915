"""The steps of docs/routing.md, on the small model and the default encoder."""

import contextlib
import csv
import json
import random

import pytest

from scorer_service.cli import fit
from scorer_service.fits.folder import Folder
from scorer_service.fits.lookup import Fits
from scorer_service.service import served_model
from scorer_service.service.served_model import ServedModel
from tests.bodies import ROOT, choice
from tests.processes import invoke, started
from tests.servers import KEY, MODEL, altered, clients, eventually

EXAMPLE = ROOT / "examples/support"
QUESTIONS = ("--questions", EXAMPLE / "questions.json")


def read(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


TRUTH = {row["text"]: row["team"] for row in read(EXAMPLE / "messages.csv")}


@pytest.fixture
def run(tmp_path, blending, monkeypatch):
    """The commands, on a model that is loaded already. It counts the prompts that it is given."""
    engine, encoder = blending.evaluator.engine, blending.evaluator.readouts.encoder
    (tmp_path / "fits").mkdir()

    class Counting:
        layers, prompts = engine.layers, 0

        async def score(self, prompts, *arguments):
            Counting.prompts += len(prompts)
            return await engine.score(prompts, *arguments)

    def load_model(settings, language_model=True, fitting=False):
        return altered(blending, engine=Counting(), fits=Fits(Folder(settings.fits).live_fits()))

    for module in (fit, served_model):
        monkeypatch.setattr(module, "load_model", load_model)
    monkeypatch.setattr(ServedModel, "running", lambda _: contextlib.nullcontext())

    def run(*arguments, **settings):
        Counting.prompts, own_engine = 0, encoder.engine
        result = invoke(tmp_path, *arguments, fits=tmp_path / "fits", **settings)
        encoder.engine, run.prompts = own_engine, Counting.prompts
        return " ".join(result.output.split())

    return run


def corrected(path):
    return write(path, [row | {"team_answer": TRUTH[row["text"]]} for row in read(path)])


def test_from_no_labels_to_a_second_version_and_back(tmp_path, run):
    inbox = write(tmp_path / "inbox.csv", [{"text": text} for text in TRUTH])
    first, second = tmp_path / "first.csv", tmp_path / "second.csv"
    fitting = *QUESTIONS, "--out", tmp_path / "fits"
    serving = {"model": MODEL, "dtype": "float32", "fits": "fits", "api_key": KEY}
    assert "40 varied rows" in run("sample", inbox, *QUESTIONS, "--rows", 40, "--out", first)
    assert "pass --corrected" in run("fit", corrected(first), *fitting)

    with (
        started(tmp_path, "serve", **serving) as server,
        clients(server.target, server.url) as service,
    ):

        def classify(text="You billed my card twice this month."):
            body = {"state": text, "classifiers": ["team"]}
            return (
                service.http.post("/v1/classify", json=body)
                .json()
                .get("answers", {})
                .get("team", {})
            )

        assert not classify()
        assert "team@1 is live" in run("fit", first, *fitting, "--corrected")
        answer, unrelated = eventually(classify), classify("Volcanoes erupt molten basalt.")
        assert (answer["choice"], answer["out_of_scope"]) == ("billing", False)
        assert (unrelated["out_of_scope"], unrelated["needs_review"]) == (True, True)

        assert "10 doubtful" in run("sample", inbox, *QUESTIONS, "--rows", 10, "--out", second)
        assert not {row["text"] for row in read(first)} & {row["text"] for row in read(second)}
        assert "team@2 is live" in run("fit", first, corrected(second), *fitting, "--corrected")
        assert run.prompts == 10 * 4  # Two prompts for the readout, and two for heads.
        eventually(lambda: classify()["version"] == 2)

        remote = {"target": server.target, "api_key": KEY}
        compared = "--classifier", "team@2", "--against-classifier", "team@1", "--json"
        output = run("eval", EXAMPLE / "messages.csv", *compared, **remote)
        report = json.loads(output[output.index("{") : output.rindex("}") + 1])
        assert report["against"]["comparisons"]["team"]["rows"] == 50
        assert report["questions"]["team"]["accuracy"] > 0.7

        run("fits", "use", "team@1")
        eventually(lambda: classify()["version"] == 1)
        assert classify()["probabilities"] == pytest.approx(answer["probabilities"], abs=1e-4)

        labelled = tmp_path / "labelled.csv"
        run("batch", inbox, *QUESTIONS, "--probabilities", "--out", labelled, **remote)
        run("batch", inbox, "--classifier", "team", "--out", tmp_path / "named.csv", **remote)
        [by_name, *_] = read(tmp_path / "named.csv")
        assert (by_name["team_version"], by_name["team_answer"]) == (
            "1",
            read(labelled)[0]["team_answer"],
        )
        (other := tmp_path / "other.json").write_text(
            QUESTIONS[1].read_text().replace("Which", "What")
        )
        few = write(tmp_path / "few.csv", read(EXAMPLE / "messages.csv")[:2])
        for verb in (["eval"], ["batch", "--out", tmp_path / "near.csv"]):
            assert "differ from those of 'team@1'" in run(
                *verb, few, "--questions", other, **remote
            )
    shares = [float(cell) for name, cell in read(labelled)[0].items() if name.startswith("team_p_")]
    assert sum(shares) == pytest.approx(1, abs=1e-5)

    rows = [row for row in read(labelled) if row["text"] in {r["text"] for r in read(first)}]
    shuffled = [
        row | {"team_answer": random.Random(n).choice(rows)["team_answer"]}
        for n, row in enumerate(rows)
    ]
    output = run("fit", write(labelled, shuffled), *fitting, "--corrected")
    assert ("team@3 is saved but not live" in output, run.prompts) == (True, 0)
    stored = b"".join(path.read_bytes() for path in (tmp_path / "fits").iterdir())
    assert not any(text[:20].encode() in stored for text in TRUTH)


def test_other_options_need_a_name_and_a_lean_needs_no_labels(tmp_path, run):
    texts = write(tmp_path / "rows.csv", [{"text": text} for text in list(TRUTH)[:20]])

    def fit_lean(question, *options):
        (asked := tmp_path / "q.json").write_text(json.dumps({"team": question}))
        return run(
            "fit",
            texts,
            "--questions",
            asked,
            "--out",
            tmp_path / "fits",
            "--equally-common",
            *options,
        )

    assert "team@1 is live" in fit_lean(choice("a", "b"))
    assert "Pass --name team" in fit_lean(choice("a", "c"))
    assert "other@1 is live" in fit_lean(choice("a", "c"), "--name", "other")
    assert "team@2 is live" in fit_lean(choice("a", "c"), "--name", "team")
    assert "other@2 is live. Ask it by name: team@2" in fit_lean(
        choice("a", "c"), "--name", "other"
    )
    assert "team@3 is live" in fit_lean(choice("a", "c"))
