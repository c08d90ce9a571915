import copy
from dataclasses import replace

import pytest
import torch

from scorer_service.engine.contract import Prompt
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.errors import SetupError
from scorer_service.models import hardware, int8
from scorer_service.models.engines import start_engine
from scorer_service.models.speed_up import speed_up
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.bodies import TICKET
from tests.fits.samples import BASIS
from tests.servers import MODEL, running
from tests.tiny_models import reference_runner, run_job, tiny_model


def test_a_few_huge_channels_do_not_cost_the_others_their_precision():
    torch.manual_seed(0)
    sizes = torch.ones(256).index_fill_(0, torch.tensor([3, 200]), 300)
    weight, bias = torch.randn(64, 256) / sizes, torch.randn(64)
    sample, new = torch.randn(2, 1, 100, 256) * sizes + 5
    layer, expected = int8.Int8Projection(weight, bias), new @ weight.T + bias
    layer(sample)
    int8.quantise(layer, 100)
    assert 1e-3 < (layer(new) - expected).norm() / expected.norm() < 0.05


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma3", "granite-hybrid"])
def test_int8_stays_near_float32(family):
    model, prompts = tiny_model(family), [Prompt((), tuple(range(40, 9, -1)), ((1,), (2,), (3,)))]
    [expected] = run_job(reference_runner(model), prompts)
    speed_up(model := copy.deepcopy(model), None, int8.Int8Projection)
    (runner := TreeRunner(HookedModel(model), 0)).pin(tuple(range(64)))
    int8.quantise(model, 64)
    [found] = run_job(runner, prompts)
    found, expected = (torch.tensor(result.log_probs).softmax(0) for result in (found, expected))
    assert 0 < (found - expected).abs().max() < 0.06


@pytest.mark.parametrize("opening", [(), (5,)])
def test_int8_starts_with_an_opening_too_short_to_show_the_channels_sizes(opening):
    model = tiny_model("llama")
    assert start_engine("tree", lambda: model, opening=opening, in_int8=True)[1] == "tree"
    assert model.model.layers[0].self_attn.q_proj._product


def test_a_real_model_gives_the_same_answers_under_another_fingerprint(model, real):
    served = load_model(Settings(model=MODEL, device="cpu", dtype="int8", readout="plain"))
    with running(served, owned=True) as service:
        ours, full = (
            s.http.post("/v1/systemone", json=TICKET).json()["answers"] for s in (service, real)
        )
    assert ours["team"]["probabilities"] == pytest.approx(full["team"]["probabilities"], abs=0.06)
    assert ("int8" in served.description, served.fingerprint != model.fingerprint) == (True, True)


def test_a_kernel_that_is_not_exact_is_refused(monkeypatch):
    product = int8._product
    monkeypatch.setattr(int8, "_product", lambda *inputs: product(*inputs).clamp(max=1000))
    with pytest.raises(SetupError, match="not exact"):
        int8._exact_levels()


def test_int8_is_for_a_cpu_and_for_fits_that_were_made_in_it():
    with pytest.raises(SetupError, match="for a CPU"):
        hardware.choose_dtype("int8", torch.device("cuda"))
    served = replace(BASIS, precision="int8")
    for made_in in (None, "bfloat16"):
        assert "another precision" in replace(BASIS, precision=made_in).mismatch(served)
    assert not served.mismatch(served)
