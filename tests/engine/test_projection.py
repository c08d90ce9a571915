"""A new torch may change the private operations that Projection uses."""

import pytest
import torch
from torch.nn.functional import linear, silu

from scorer_service.engine import projection
from scorer_service.engine.projection import Projection


def removed(*_):
    raise AttributeError("no such operation")


@pytest.fixture(autouse=True)
def unprobed():
    projection._works.cache_clear()
    yield
    projection._works.cache_clear()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compact", [False, True])
def test_the_pinned_torch_passes_the_probe(caplog, dtype, compact):
    Projection(torch.ones(8, 8, dtype=dtype), None, compact)
    assert not caplog.records


@pytest.mark.parametrize("changed", [removed, lambda x, *_: torch.zeros_like(x)])
@pytest.mark.parametrize(
    ("library", "name"),
    [
        ("mkldnn", "_reorder_linear_weight"),
        ("mkldnn", "_linear_pointwise"),
        ("quantized", "linear_prepack_fp16"),
        ("quantized", "linear_dynamic_fp16"),
    ],
)
def test_a_changed_operation_costs_only_speed(monkeypatch, caplog, library, name, changed):
    monkeypatch.setattr(getattr(torch.ops, library), name, changed)
    torch.manual_seed(0)
    weight, bias, x = torch.randn(8, 16).half().float(), torch.randn(8), torch.randn(3, 16)
    for _ in range(2):
        layer = Projection(weight, bias, compact=library == "quantized")
        torch.testing.assert_close(layer(x, with_silu=True), silu(linear(x, weight, bias)))
    assert caplog.text.count("failed its check") == 1
