"""`Scorer.fit`, and which versions go live. The model's scores are scripted."""

import _thread
import asyncio
import threading
from dataclasses import replace

import pandas as pd
import pytest

from scorer_service import AsyncScorer, NotFound, Scorer, SetupError
from scorer_service.fits.folder import Folder
from scorer_service.models import loading
from scorer_service.models.loaded import LoadedModel
from scorer_service.models.source import ModelSource
from scorer_service.quality import promotion
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.bodies import choice
from tests.fits.samples import for_type, leaning, store
from tests.servers import KEY, MODEL, ScriptedEngine, altered, eventually

TEAM = {"team": choice("a", "b", "c")}


def rows(labels="abc", id_="team"):
    return pd.DataFrame([{"text": f"{n}", id_: labels[n % len(labels)]} for n in range(24)])


@pytest.fixture
def loads(model, monkeypatch):
    """The engine of each model that was loaded. A model's name stands for its weights."""
    engines = []

    def load(settings, live, fitting):
        engines.append(engine := ScriptedEngine())
        basis = replace(model.basis, model=settings.model, weights=settings.model)
        readouts, source = altered(model, engine=engine).evaluator.readouts, ModelSource(MODEL, "m")
        return LoadedModel(source, readouts, engine, basis, settings.model, 2**18, "a script")

    monkeypatch.setattr(loading, "load", load)
    return engines


@pytest.fixture
def fits(tmp_path):
    return tmp_path / "new" / "fits"


@pytest.fixture
def scorer(fits, loads):
    with Scorer("old", fits=fits, readout="plain") as opened:
        yield opened


def test_a_scorer_makes_the_folder_and_answers_with_its_fit_at_once(scorer, fits, loads):
    with pytest.warns(UserWarning, match=str(fits)) as caught:
        answers = [scorer.ask("x", TEAM)["team"] for _ in range(2)]
    assert (len(caught), answers[1].probabilities["b"]) == (1, pytest.approx(1 / 3))
    results = scorer.fit(rows("abbbbbbbbbbc"), TEAM, "text")
    team = results["team"]
    assert (team.version, team.live, team.accuracy) == (1, True, pytest.approx(20 / 24))
    assert "accuracy 0.833 on 24 held-out rows" in repr(results)
    [engine] = loads
    engine.reset()
    assert scorer.ask("0", ["team"])["team"].choice == "b"
    assert len(engine.prompts) == 1  # A training row, but serving uses no cache.


def test_the_asyncio_twin_fits(fits, loads):
    async def fit_and_ask():
        async with AsyncScorer("old", fits=fits) as scorer:
            await scorer.fit(rows(), TEAM, name="mine", progress=False)
            return await scorer.ask("x", ["mine"])

    assert asyncio.run(fit_and_ask())["mine"].version == 1


def test_what_cannot_be_fitted_is_refused_with_its_cause(scorer, scripted):
    with Scorer(target=scripted.target, api_key=KEY) as remote, Scorer("old") as folderless:
        for other, words in ((remote, "in this process"), (folderless, "fits=")):
            with pytest.raises(SetupError, match=words):
                other.fit(rows(), TEAM)
    for wrong, words in (({"recall": 0.9}, "yes-or-no"), ({"name": "a@1"}, "^name cannot")):
        with pytest.raises(SetupError, match=words):
            scorer.fit(rows(), TEAM, **wrong)
    with pytest.raises(SetupError, match=r"nothing was fitted.*too few rows"):
        scorer.fit(rows()[:5], TEAM)


def test_ctrl_c_saves_nothing_and_the_scorer_goes_on(scorer, fits, loads):
    [engine] = loads
    engine.open.clear()
    threading.Thread(
        target=lambda: eventually(lambda: engine.prompts) and _thread.interrupt_main()
    ).start()
    with pytest.raises(KeyboardInterrupt):
        scorer.fit(rows(), TEAM)
    eventually(lambda: engine.cancelled == len(engine.prompts))
    engine.open.set()
    assert (Folder(fits).classifiers, scorer.fit(rows(), TEAM)["team"].version) == ({}, 1)


def test_a_version_with_one_class_or_fewer_options_does_not_go_live(scorer):
    def why(labels, **options):
        return scorer.fit(rows(labels), TEAM, **options)["team"].why_not_live

    assert why("b") == "all of its rows are labelled b"
    assert why("ab", live=False) == "you asked for that"
    with pytest.raises(NotFound):
        scorer.ask("x", ["team"])
    assert (why("ab"), why("ab"), why("abc")) == (None, None, None)
    assert why("ac") == "no row is labelled b, and team@5 had such rows"
    assert scorer.ask("x", ["team"])["team"].version == 5


def test_an_older_version_is_taken_to_have_had_labels_for_every_option_that_remains():
    new = leaning(names=("a", "b", "z"), labelled=(0, 1))
    assert "no row is labelled z" in promotion.why_too_few_labels(new, leaning())
    assert promotion.why_too_few_labels(new, leaning(names=("a", "gone"))) is None


def test_an_id_like_a_version_takes_over_no_version(scorer):
    scorer.fit(rows(), TEAM)
    other = scorer.fit(rows("xy", "team@1"), {"team@1": choice("x", "y")})["team@1"]
    assert (other.name, scorer.ask("x", ["team@1"])["team"].choice) == ("team_1", "a")
    assert scorer.fit(rows(id_="team@1"), {"team@1": TEAM["team"]})["team@1"].title == "team@2"


@pytest.mark.parametrize(
    ("model_of_rival", "questions", "words"),
    [
        ("old", TEAM, "no row is labelled c"),
        ("new", {"other": choice("a", "b", "c", "d")}, "other@1 went live meanwhile"),
    ],
)
def test_of_two_fits_at_once_the_second_is_judged_again(
    scorer, fits, monkeypatch, model_of_rival, questions, words
):
    editing = Folder.editing

    def after_a_rival(path):
        monkeypatch.setattr(Folder, "editing", editing)
        rival.fit(rows(id_=next(iter(questions))), questions)
        return editing(path)

    with Scorer(model_of_rival, fits=fits) as rival:
        monkeypatch.setattr(Folder, "editing", after_a_rival)
        assert words in scorer.fit(rows("ab"), TEAM)["team"].why_not_live
    assert len(load_model(Settings(model=model_of_rival, fits=fits)).evaluator.fits.live) == 1


def test_a_new_model_gets_versions_in_the_same_folder(scorer, fits):
    tone = {"tone": choice("x", "y")}
    scorer.fit(rows(), TEAM)
    scorer.fit(rows("xy", "tone"), tone)
    store(fits, for_type())
    with Scorer("new", fits=fits) as moved:
        for asked in (TEAM, ["team"], {"any": choice("p", "q")}):
            with pytest.raises(SetupError, match=r"other weights.*Scorer.fit"):
                moved.ask("x", asked)
        results = moved.fit(rows(), TEAM)
        assert (results["team"].live, "tone@1 was made with" in results.notes[-1]) == (True, True)
        assert moved.ask("x", TEAM)["team"].choice == "a"
        with pytest.raises(SetupError, match="tone@1"):
            load_model(Settings(model="new", fits=fits))
        moved.fit(rows("xy", "tone"), tone)
    with Folder.editing(fits) as folder:
        folder.delete("choice")
    served = load_model(Settings(model="new", fits=fits))
    assert list(served.evaluator.fits.versions) == ["team@2", "tone@2"]
