"""What a GPU can lack. torch's answers about the card are scripted."""

import io
import os
import sys
import warnings
from unittest.mock import patch

import pytest
import torch
from joblib.externals.loky.backend import context
from transformers import AutoConfig

from benchmarks.engine import SHAPES
from benchmarks.gpu_memory import CASES, peak_bytes
from scorer_service.errors import SetupError
from scorer_service.models import checkpoint, hardware, loading
from scorer_service.service.served_model import load_model
from scorer_service.settings import Settings
from tests.servers import MODEL


@pytest.fixture
def card(monkeypatch):
    def script(capability=(8, 0), free_bytes=2**34):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_name": "The Card",
            "get_device_capability": capability,
            "get_arch_list": ["sm_75", "sm_90a", "compute_120"],
            "mem_get_info": (free_bytes, free_bytes),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    return script


def test_a_missing_gpu_is_named():
    with pytest.raises(SetupError, match="cuda:99"):
        hardware.choose_device("cuda:99")


@pytest.mark.parametrize(
    ("traits", "words"),
    [
        ({"capability": (7, 0)}, "The Card has compute capability 7.0, and this torch needs 7.5"),
        ({"free_bytes": 2**30}, "needs 1.3 GiB, but The Card has 1.0 GiB free"),
    ],
)
def test_an_unfit_card_is_named_before_the_weights_download(card, monkeypatch, traits, words):
    card(**traits)
    monkeypatch.delattr(checkpoint, "load_weights")
    with pytest.raises(SetupError, match=f"{words}.*SCORER_DEVICE=cpu"):
        load_model(Settings(model=MODEL))


@pytest.mark.parametrize(
    ("dtype", "free_gib", "words"),
    [
        ("auto", 14.6, "needs 16.7 GiB in float32, .* such as HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        ("auto", 5, "such as ibm-granite/granite-4.0-350m"),
        ("bfloat16", 14.6, "cannot compute in bfloat16.* such as HuggingFaceTB/SmolLM2-1.7B"),
    ],
)
def test_a_card_without_bfloat16_is_told_which_model_fits(
    card, monkeypatch, dtype, free_gib, words
):
    card((7, 5), int(free_gib * 2**30))
    config = AutoConfig.for_model(**SHAPES["qwen3.5-4b"], tie_word_embeddings=True)
    monkeypatch.setattr(checkpoint, "load_config", lambda *_: config)
    monkeypatch.delattr(checkpoint, "load_weights")
    with pytest.raises(SetupError, match=words):
        load_model(Settings(model=MODEL, dtype=dtype))


def test_128_short_requests_fit_the_room_that_start_up_asks_for(card):
    free = hardware.WORKING_BYTES + 2**28  # A little more, so that there is a cache to fill.
    card(free_bytes=free)
    cache_bytes, chunk_bytes = hardware.divide_memory(torch.device("cuda"), None)
    assert (
        0
        < cache_bytes
        < peak_bytes("qwen3.5-4b", CASES["128 short"], cache_bytes, chunk_bytes)
        < free
    )


@pytest.mark.parametrize(
    ("files", "asked", "threads"),
    [
        ({"cpu.max": "100000 100000"}, "", [1]),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, "", [1]),
        ({"cpu.max": "100000 100000"}, "2", []),
        ({"cpu.max": "max 100000"}, "", []),
    ],
)
def test_threads_follow_a_containers_limit_unless_they_are_set(monkeypatch, files, asked, threads):
    files, chosen = {f"/sys/fs/cgroup/{name}": text for name, text in files.items()}, []
    exists = os.path.exists
    monkeypatch.setattr(
        os.path, "exists", lambda p: p in files if "cgroup" in str(p) else exists(p)
    )
    monkeypatch.setattr(context, "open", lambda path: io.StringIO(files[path]), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    with pytest.raises(SetupError, match="cuda:99"):  # Which spares this test the loading.
        loading.load(Settings(model=MODEL, device="cuda:99"))
    assert chosen == threads


def test_an_old_driver_is_named(monkeypatch, caplog):
    def is_available():
        warnings.warn("The NVIDIA driver on your system is too old (found 12020)", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    assert hardware.choose_device("auto").type == "cpu"
    assert "Update the driver" in caplog.text
    with pytest.raises(SetupError, match="Update the driver"):
        hardware.choose_device("cuda")


def test_a_missing_compiler_is_named_and_turns_off_the_kernels_that_need_it(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with patch.dict(sys.modules):
        sys.modules.pop("fla", None)
        hardware.hide_unusable_kernels(torch.device("cuda"), torch.bfloat16)
        assert sys.modules["fla"] is None
    assert "Install gcc" in caplog.text


def test_a_container_without_the_memory_is_told_before_the_download(monkeypatch, tmp_path):
    (limit := tmp_path / "memory.max").write_text(f"{7 * 2**30}\n")
    (unlimited := tmp_path / "other").write_text("max\n")
    monkeypatch.setattr("scorer_service.models.host_limits.MEMORY_LIMITS", (limit, unlimited))
    monkeypatch.setattr(checkpoint, "count_parameters", lambda config: 3_075_098_624)
    monkeypatch.delattr(checkpoint, "load_weights")
    with pytest.raises(SetupError, match=r"needs 7.9 GiB .* has 7.0 GiB.* such as .*SmolLM2-1.7B"):
        load_model(Settings(model=MODEL, device="cpu"))
