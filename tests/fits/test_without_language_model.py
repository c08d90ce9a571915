"""A classifier that reads only the encoder needs no language model, and is tied to none."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from scorer_service import AsyncScorer, Scorer
from scorer_service.api.workflows.batch_progress import SavedProgress
from scorer_service.errors import InvalidRequest, NotFound, SetupError
from scorer_service.fits.fit import Correction, Method
from scorer_service.judging.catalogue import ModelTraits, Readouts
from scorer_service.models import loading
from scorer_service.models.prompt_file import load_template
from scorer_service.models.source import ModelSource
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.bodies import ROOT
from tests.fits.samples import BASIS, leaning, store
from tests.processes import invoke
from tests.servers import MODEL

OPTIONS = {"z": "Is z", "a": "Is a"}
TEAM = {"team": {"type": "choice", "instructions": "Which team?", "criteria": OPTIONS}}
OTHER = {"late": {"type": "noul", "instructions": "Is it late?"}}


@pytest.fixture
def team(blending):
    """Made beside a language model that is gone."""
    head = Correction(Method.HEAD, 1, np.zeros(2), np.random.default_rng(0).normal(size=(2, 384)))
    encoder = {"encoder": blending.basis.encoder, "encoder_digest": blending.basis.encoder_digest}
    basis = replace(BASIS, adapter="lora", precision="bfloat16", **encoder)
    return replace(leaning(inputs=("encoder",), basis=basis), correction=head)


@pytest.fixture
def fits(tmp_path, team):
    (path := tmp_path / "fits").mkdir()
    store(path, team)
    return path


@pytest.fixture
def loads(monkeypatch):
    """The bases that each loading of the language model was given."""
    calls, load = [], loading.load_local

    def counted(settings, live, fitting):
        calls.append([fit.basis for fit in live if fit.reads_language_model])
        return load(settings, live, fitting)

    monkeypatch.setattr(loading, "load_local", counted)
    return calls


def test_a_scorer_loads_the_language_model_for_the_first_question_that_needs_it(fits, loads):
    with Scorer(MODEL, fits=fits, dtype="float32", readout="plain") as scorer:
        before = scorer.ask("Hello", ["team"])["team"].probabilities
        assert scorer.ask("Hello", TEAM)["team"].probabilities == pytest.approx(before)
        with pytest.raises(NotFound, match="team@1"):
            scorer.ask("Hello", ["teem"])
        under_way = scorer.ask_many(["Hello"] * 2, ["team"])
        assert loads == []
        assert 0 < scorer.ask("Hello", OTHER)["late"].noul < 1
        for answers in [*under_way, scorer.ask("Hello", TEAM | OTHER)]:
            assert answers["team"].probabilities == pytest.approx(before, abs=0.02)
    assert loads == [[]]  # The classifier had no say in the model or its precision.


def test_a_closed_scorer_loads_nothing(fits, loads):
    async def ask():
        async with AsyncScorer(MODEL, fits=fits) as scorer:
            assert (await scorer.ask("Hello", ["team"]))["team"].version == 1
        with pytest.raises(SetupError, match="closed"):
            await scorer.ask("Hello", OTHER)

    asyncio.run(ask())
    assert loads == []


def test_wrong_settings_are_refused_at_once(fits, tmp_path):
    with pytest.raises(SetupError, match="could not load the model"):
        Scorer(str(tmp_path), fits=fits)
    with pytest.raises(SetupError, match="SCORER_FITS"):
        Scorer("none")
    with pytest.raises(SetupError, match="SCORER_ENCODER"):
        Scorer("none", fits=fits, encoder="none")


def test_with_no_model_all_else_is_refused_and_goes_to_no_other_classifier(fits, team):
    store(fits, leaning(name="lettered", question_id="lettered"))
    with Scorer("none", fits=fits) as scorer:
        assert scorer.ask("Hello", ["team"])["team"].version == 1
        assert [fit.name for fit in scorer.session.models().models[0].fits] == ["team"]
        for questions in (OTHER, ["lettered"], TEAM):
            with pytest.raises(
                NotFound, match=r"needs a language model.*SCORER_MODEL=none.*team@1"
            ):
                scorer.ask("Hello", questions)
        with pytest.raises(InvalidRequest, match="at least"):
            scorer.ask("a " * 500_000, ["team"])


def test_with_no_model_a_new_version_that_needs_one_does_not_replace_the_served_one(fits, caplog):
    served = load_model(Settings(model="none", fits=fits))
    store(fits, leaning())
    served.registry.refresh()
    assert served.registry.fits.named("team").version == 1
    assert "team@2 needs a language model" in caplog.text


def test_the_commands_load_no_language_model_for_it(tmp_path, fits, loads, monkeypatch):
    (rows := tmp_path / "rows.csv").write_text("text,team\nHello,z\nGoodbye,a\n")
    (texts := tmp_path / "texts.csv").write_text("text\nHello\nGoodbye\n")
    (questions := tmp_path / "questions.json").write_text(json.dumps(TEAM))
    batch = ["batch", texts, "--questions", questions, "--out", tmp_path / "out.csv"]

    add = SavedProgress.add

    def add_one(saved, *arguments, **more):
        if saved.count():
            raise OSError("the disk is full")
        add(saved, *arguments, **more)

    with monkeypatch.context() as patch:
        patch.setattr(SavedProgress, "add", add_one)
        assert "1 of 2 rows are saved" in invoke(tmp_path, *batch, model="none", fits=fits).output
    for command in (
        batch,  # It resumes under another model.
        ["eval", rows, "--questions", questions],
        ["sample", texts, "--questions", questions, "--out", tmp_path / "picked.csv"],
    ):
        result = invoke(tmp_path, *command, model=MODEL, fits=fits)
        assert result.exit_code == 0, result.output
    assert loads == []


def test_it_is_tied_to_the_encoder_alone(team, blending):
    readouts, served = blending.evaluator.readouts, replace(blending.basis, precision="int8")
    assert team.why_unsuitable(served, readouts) is None
    other = replace(team, basis=replace(team.basis, encoder_digest="other"))
    assert "another encoder" in other.why_unsuitable(served, readouts)
    without = Readouts(readouts.own, readouts.traits)
    assert "another encoder" in team.why_unsuitable(replace(served, encoder_digest=None), without)
    both = replace(team, inputs=("encoder", "state_taps"))
    assert "other weights" in both.why_unsuitable(served, readouts)


@pytest.mark.parametrize("precision", ["bfloat16", "float32"])
def test_a_fit_made_in_int8_is_served_in_more_bits(precision):
    assert replace(BASIS, precision="int8").mismatch(replace(BASIS, precision=precision)) is None


def test_it_is_served_beside_a_model_that_has_a_prompt_of_its_own(team, blending, tokenizer):
    settings = Settings(prompt=ROOT / "examples/prompt.json")
    own = load_template(ModelSource(MODEL, MODEL), settings, tokenizer, None)
    readouts = Readouts(own, ModelTraits(), blending.evaluator.readouts.encoder)
    assert team.why_unsuitable(replace(blending.basis, chat_template=own.digest), readouts) is None
