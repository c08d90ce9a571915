"""What a GPU can lack. torch's answers about the card are scripted."""

import sys
import warnings
from unittest.mock import patch

import pytest
import torch

from scorer_service.errors import SetupError
from scorer_service.models import checkpoint, hardware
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
