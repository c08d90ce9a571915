"""`scorer fit`, on scripted scores."""

import asyncio
import json
import math
import re

import numpy as np
import pytest

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.cli import fit as fit_command
from scorer_service.fits.folder import Folder
from scorer_service.fits.lookup import Fits
from scorer_service.judging.questions import Request
from scorer_service.quality.fitting import Fitter
from scorer_service.quality.progress import no_progress
from scorer_service.quality.thresholds import Aim
from scorer_service.tables.table import ReadOptions
from tests.bodies import NOUL, ROOT, choice
from tests.processes import invoke
from tests.servers import ScriptedEngine, altered

EXAMPLE = ROOT / "examples/support"
QUESTIONS = ("--questions", EXAMPLE / "questions.json")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def fit_scripted(tmp_path, model, monkeypatch):
    """`scorer fit` on an engine that is always sure of Yes, and has no hidden states."""
    engine = ScriptedEngine()
    engine.scores = lambda prompt: [-0.001, -7]

    def load_model(settings, fitting):
        (settings.fits / "cache.sqlite").unlink(missing_ok=True)  # The script can change.
        return altered(model, engine=engine, fits=Fits(Folder(settings.fits, fitting).live_fits()))

    monkeypatch.setattr(fit_command, "load_model", load_model)

    def fit(instructions, labels, *options):
        rows = [
            {
                "state": str(n),
                "questions": {"q": NOUL | {"instructions": asked}},
                "expected": {"q": label},
            }
            for n, (asked, label) in enumerate(zip(instructions, labels, strict=True))
        ]
        data = write_rows(tmp_path / "rows.jsonl", rows)
        arguments = "fit", data, "--out", tmp_path / "fits", *options
        output = " ".join(invoke(tmp_path, *arguments).output.split())
        return output, Folder(tmp_path / "fits").live_fits()

    fit.engine = engine
    return fit


def before_and_after(output, figure):
    found = re.search(rf"{figure}[^│]*│ ([\d.]+)[^│]*│ ([\d.]+)", output)
    return float(found[1]), float(found[2])


ONE_OFFS = [f"Is it {n}?" for n in range(40)], [True, True, True, False] * 10


def test_a_temperature_for_a_type_is_fitted_only_when_asked(fit_scripted):
    output, fits = fit_scripted(*ONE_OFFS)
    assert (fits, "--type-temperature" in output) == ([], True)

    output, [fit] = fit_scripted(*ONE_OFFS, "--type-temperature")
    yes = 0.75 * 41 / 42 + 0.5 / 42  # Three in four, smoothed by one row's worth.
    assert fit.correction.temperature == pytest.approx(6.999 / math.log(yes / (1 - yes)), rel=1e-4)
    assert before_and_after(output, "NLL") == (1.751, 0.588)  # On its own rows it would be 0.562.


def test_a_stored_temperature_for_a_type_stays(fit_scripted):
    _, [stored] = fit_scripted(*ONE_OFFS, "--type-temperature")
    output, [_, kept] = fit_scripted(["Late?"] * 20, [True, False] * 10)
    assert (kept.digest, "keeps its earlier temperature" in output) == (stored.digest, True)


def test_the_figures_are_those_of_the_method_that_is_saved(fit_scripted):
    """With a slight lean to No, some folds would choose a bias. A temperature moves no answer."""
    rng = np.random.default_rng(12)
    labels = [True, False] * 15
    leads = iter(rng.normal(size=30) * 4 + np.where(labels, 1, -3))
    fit_scripted.engine.scores = lambda prompt: [-20 + next(leads), -20]
    output, [fit] = fit_scripted(["Late?"] * 30, labels)
    before, after = before_and_after(output, "accuracy")
    assert (fit.correction.method, after) == ("temperature", before)


def test_fit_recommends_no_threshold_for_a_guesser(fit_scripted):
    output, [_] = fit_scripted(["Late?"] * 40, [True] * 37 + [False] * 3)
    assert "no better than guessing" in output
    assert "act where" not in output


def test_the_options_for_the_aim_and_for_holding_back(fit_scripted, tmp_path):
    data = ["Late?"] * 20, [True, False] * 10
    output, live = fit_scripted(*data, "--not-live", "--recall", 0.8)
    assert (live, "q@1 is saved but not live" in output) == ([], True)
    assert Folder(tmp_path / "fits").version("q", 1).figures.recall == 0.8
    assert "within is for scales" in fit_scripted(*data, "--within", 1)[0]


def test_thin_data_is_reported_and_no_option_becomes_impossible(tmp_path, model):
    def row(n, name, question):
        label = ["cat", "dog"][n % 2]
        return {"state": f"a {label} {n}", "questions": {name: question}, "expected": {name: label}}

    rows = [row(n % 20, "pet", choice("cat", "dog", "fish")) for n in range(22)]
    rows += [row(n, "few", choice("cat", "dog")) for n in range(3)]
    labelled, _ = read_labelled(
        write_rows(tmp_path / "rows.jsonl", rows), None, None, ReadOptions()
    )
    fitter = Fitter(model.evaluator, model.basis, [row.examples[0] for row in labelled], Aim())
    [fitted] = asyncio.run(fitter.fit(no_progress))

    for words in ("2 rows repeat", "few: too few rows", "no row is labelled fish"):
        assert words in " ".join(fitter.notes)
    evaluator = altered(model, fits=Fits([fitted.fit])).evaluator
    [answer] = asyncio.run(evaluator.score(evaluator.plan(Request("fish", ("pet",))), ""))
    assert answer.best == 2
