"""With no model set, a folder of fits names its own."""

from dataclasses import replace

import pytest

from scorer_service.errors import SetupError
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
