import copy
import math
from dataclasses import replace

import pytest
import torch

from scorer_service.engine.contract import Prompt
from scorer_service.errors import SetupError
from scorer_service.models import checkpoint, hardware, int8, int8_kernel, precision
from scorer_service.models.int8_start import Int8Start
from scorer_service.models.int8_store import Int8Store
from scorer_service.models.source import ModelSource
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
    layer, expected = int8.Int8Projection(weight, bias, torch.float32), new @ weight.T + bias
    with int8.watching(layer):
        layer(sample)
    int8.install(layer, *next(int8.quantised_groups(layer, 100)))
    assert 1e-3 < (layer(new) - expected).norm() / expected.norm() < 0.05


OPENING, SAMPLES = tuple(range(64)), [Prompt((), (7, 8, 9), ((1,), (2,)))]


@pytest.fixture
def start_in_int8(tmp_path):
    """Starts a tiny model from its files. `read` says whether each load read all the weights."""

    def load(digested):
        start.read.append(digested)
        digests[:] = ["measured"] * digested
        return checkpoint.load_weights(str(tmp_path), torch.float32)

    def start(family="llama", opening=OPENING, bound=1):
        if not (tmp_path / "config.json").exists():
            tiny_model(family).save_pretrained(tmp_path)
        start.store = Int8Store(ModelSource(str(tmp_path), "tiny"), torch.float32, opening)
        runner = Int8Start(start.store, torch.float32, opening).runner(
            load, digests, SAMPLES, bound
        )
        assert isinstance(runner, str) or digests == ["measured"]
        return runner

    start.read, digests = [], []
    return start


def scores(runner):
    return run_job(
        runner, [Prompt(OPENING, tuple(range(40, 9, -1)), ((1,), (2,), (3,)), public=64)]
    )[0].log_probs


@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma3", "granite-hybrid"])
def test_int8_stays_near_float32_and_a_second_start_gives_the_same(start_in_int8, family):
    first, second = scores(start_in_int8(family)), scores(start_in_int8())
    found, expected = (
        torch.tensor(x).softmax(0) for x in (first, scores(reference_runner(tiny_model(family))))
    )
    assert 0 < (found - expected).abs().max() < 0.06
    assert first == second
    assert start_in_int8.read == [True, family == "granite-hybrid"]  # Its carries are no tensors.


def test_weights_packed_for_another_cpu_are_made_anew(start_in_int8, monkeypatch):
    write = Int8Store.write

    def write_other_layout(store, name, tensors):
        write(store, name, {k: v + 1 if k == "layout" else v for k, v in tensors.items()})

    with monkeypatch.context() as patch:
        patch.setattr(Int8Store, "write", write_other_layout)
        expected = scores(start_in_int8())
    assert scores(start_in_int8()) == expected
    assert start_in_int8.read == [True, False, True]


@pytest.mark.parametrize("file", ["*q_proj*", "opening*", "manifest", "verdict*"])
def test_a_damaged_store_is_rebuilt_and_changes_no_answer(start_in_int8, file):
    expected = scores(start_in_int8())
    content = bytearray((path := next(start_in_int8.store.folder.glob(file))).read_bytes())
    content[-1 if "verdict" in file else -5] ^= 1
    path.write_bytes(content)
    assert [scores(start_in_int8()), scores(start_in_int8())] == [expected] * 2
    assert start_in_int8.read[-2:] == [True, False]


def test_new_weights_in_the_same_folder_are_quantised_anew(start_in_int8, tmp_path):
    before, changed = scores(start_in_int8()), copy.deepcopy(tiny_model("llama"))
    changed.model.layers[0].mlp.down_proj.weight.neg_()
    changed.save_pretrained(tmp_path)
    after = scores(start_in_int8())
    assert after == pytest.approx(scores(reference_runner(changed)), abs=0.3)
    assert (after != before, start_in_int8.read) == (True, [True, True])


def test_a_model_that_drifts_too_far_is_measured_only_once(start_in_int8):
    for _ in range(2):
        assert "moves this model's answers" in start_in_int8(bound=1e-9)
    assert start_in_int8.read == [True]
    assert not list(start_in_int8.store.folder.glob("*.safetensors"))


def test_a_store_that_cannot_be_written_costs_only_time(start_in_int8, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", tmp_path / "config.json")
    assert scores(start_in_int8()) == scores(start_in_int8())


@pytest.mark.parametrize("opening", [(), (5,)])
def test_int8_starts_with_an_opening_too_short_to_show_the_channels_sizes(start_in_int8, opening):
    assert start_in_int8(opening=opening).model._model.model.layers[0].self_attn.q_proj._product


@pytest.mark.parametrize(
    ("vnni", "parameters", "made_in", "expected"),
    [
        (True, 3e9, [], precision.MOST_DRIFT),
        (True, 3e8, [], 0),
        (True, None, [], 0),
        (False, 3e9, [], 0),
        (True, 3e9, ["int8", "bfloat16"], 0),
        (True, 3e9, [None], 0),
        (True, 3e8, ["int8"], math.inf),
        (False, 3e9, ["int8"], 0),
    ],
)
def test_when_auto_means_int8(monkeypatch, vnni, parameters, made_in, expected):
    monkeypatch.setattr(precision, "has_int8_hardware", lambda: vnni)
    fitted = [replace(BASIS, precision=name) for name in made_in]
    assert precision.most_drift(Settings(), torch.device("cpu"), parameters, fitted) == expected


def test_a_recurrent_model_keeps_its_bits(monkeypatch):
    monkeypatch.setattr(precision, "has_int8_hardware", lambda: True)
    layers = ["linear_attention", "full_attention"]
    assert not precision.most_drift(Settings(), torch.device("cpu"), 3e9, [], layers)


def test_a_real_model_gives_the_same_answers_under_another_fingerprint(model, real):
    served = load_model(Settings(model=MODEL, device="cpu", dtype="int8", readout="plain"))
    with running(served, owned=True) as service:
        ours, full = (
            s.http.post("/v1/systemone", json=TICKET).json()["answers"] for s in (service, real)
        )
    assert ours["team"]["probabilities"] == pytest.approx(full["team"]["probabilities"], abs=0.06)
    assert ("int8" in served.description, served.fingerprint != model.fingerprint) == (True, True)


def test_a_kernel_that_is_not_exact_is_refused(monkeypatch):
    product = int8_kernel.product
    monkeypatch.setattr(int8_kernel, "product", lambda *inputs: product(*inputs).clamp(max=1000))
    with pytest.raises(SetupError, match="not exact"):
        int8_kernel.exact_levels()


def test_int8_is_for_a_cpu_and_for_fits_that_were_made_in_it():
    with pytest.raises(SetupError, match="for a CPU"):
        hardware.choose_dtype("int8", torch.device("cuda"))
    served = replace(BASIS, precision="int8")
    for made_in in (None, "bfloat16"):
        assert "another precision" in replace(BASIS, precision=made_in).mismatch(served)
    assert not served.mismatch(served)
