"""With no model set, a folder of fits names its own."""

from dataclasses import replace

import pytest

from scorer_service.errors import SetupError
from scorer_service.models import checkpoint
from scorer_service.models.model_of_fits import bases_that_may_run, model_of
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.fits.samples import BASIS, leaning, store
from tests.servers import MODEL


def test_the_model_of_the_live_versions_is_loaded(tmp_path, model):
    store(
        tmp_path, leaning(basis=replace(BASIS, model="an/earlier-one")), leaning(basis=model.basis)
    )
    served = load_model(Settings(fits=tmp_path, dtype="float32", readout="plain"))
    assert (served.id, list(served.evaluator.fits.live)) == (MODEL, ["team"])


@pytest.mark.parametrize(
    ("models", "words"),
    [(["a/one", "b/two"], "a/one and b/two.*scorer fits use"), (["mine"], "Set SCORER_MODEL")],
)
def test_fits_that_name_no_one_model_stop_the_start(tmp_path, models, words):
    store(tmp_path, *(leaning(name=name, basis=replace(BASIS, model=name)) for name in models))
    with pytest.raises(SetupError, match=words):
        load_model(Settings(fits=tmp_path))


def test_fit_goes_on_with_the_newest_of_two_models():
    live = [leaning(basis=replace(BASIS, model=f"a/{n}"), created=n) for n in ("2027", "2026")]
    assert model_of(live, Settings(), fitting=True) == "a/2027"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model": "a/larger", "parameters": 10**9}, "other weights"),
        ({"adapter": "lora"}, "another adapter"),
        ({"chat_template": "edited"}, "another chat template"),
    ],
)
def test_a_change_is_said_before_the_weights_load(tmp_path, model, monkeypatch, change, words):
    store(tmp_path, leaning(basis=replace(model.basis, **change)))
    monkeypatch.delattr(checkpoint, "load_weights")
    with pytest.raises(SetupError, match=f"team@1 was made with {words}.*scorer fit .* --out"):
        load_model(Settings(model=MODEL, fits=tmp_path))


def test_a_copy_under_another_name_may_run_and_an_older_version_is_sized_from_the_cache(model):
    live, settings = [leaning(basis=replace(model.basis, parameters=None))], Settings()
    copy = replace(model.basis, model="a/copy", weights=None)
    assert bases_that_may_run(live, copy, settings, fitting=False) == [live[0].basis]
    assert bases_that_may_run(live, replace(copy, parameters=10**9), settings, fitting=True) == []


def test_only_fitting_accepts_a_missing_folder(tmp_path):
    with pytest.raises(SetupError, match="could not read the fits"):
        load_model(Settings(model=MODEL, fits=tmp_path / "missing"))
