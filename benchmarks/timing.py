"""Interleaved timing, and the ceiling that the machine's matrix products set."""

import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from transformers import AutoModelForCausalLM

from scorer_service.engine.contract import Prompt, label_branches
from scorer_service.engine.projection import Projection

T = TypeVar("T")


async def median_seconds(
    runners: Mapping[str, Callable[[T], Awaitable[object]]],
    new_input: Callable[[], T],
    rounds: Mapping[str, int],
    before_round: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Each round gives one new input to all runners in turn, so that noise hits them alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for round_ in range(max(rounds[name] for name in runners)):
        before_round()
        given = new_input()
        for name in list(runners)[:: -1 if round_ % 2 else 1]:
            if round_ < rounds[name]:
                start = time.perf_counter()
                await runners[name](given)
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


class Ceiling:
    """The rate of one large matrix product, by the faster of our route and torch's."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        weight = torch.randn(8192, 2048, dtype=dtype, device=device)
        rows = 8192 if device.type == "cuda" else 1024
        self._x = torch.randn(rows, 2048, dtype=dtype, device=device)
        self._work = 2 * rows * weight.numel()
        self._products = (
            Projection(weight, None),
            partial(torch.nn.functional.linear, weight=weight),
        )
        self._times: list[float] = []

    def measure(self) -> None:
        """Called in every round, since a shared machine's speed drifts."""
        times = []
        for product in self._products * 3:
            start = time.perf_counter()
            product(self._x)[0, 0].item()  # Waits for a GPU.
            times.append(time.perf_counter() - start)
        self._times.append(min(times))
        time.sleep(0.05)  # Until OpenMP's threads stop spinning.

    @property
    def flops(self) -> float:
        return self._work / statistics.median(self._times)


def needed_flops(config: Any, prompts: Sequence[Prompt], cached_tokens: int = 0) -> float:
    """The layers' projections and attention, over each distinct token that is not cached."""
    with torch.device("meta"):
        layers = AutoModelForCausalLM.from_config(config).model.layers
    weights = sum(weight.numel() for weight in layers.parameters() if weight.dim() == 2)
    widths = sum(m.self_attn.o_proj.in_features for m in layers if hasattr(m, "self_attn"))
    nodes: dict[tuple[int, int], int] = {}
    total = 0.0
    for prompt in prompts:
        for prefix in label_branches(prompt.labels):
            parent = -1
            for position, token in enumerate(prompt.token_ids + prefix):
                if (parent, token) not in nodes and position >= cached_tokens:
                    total += 2 * weights + 4 * widths * (position + 1)
                parent = nodes.setdefault((parent, token), len(nodes))
    return total


def report(name: str, seconds: Mapping[str, float], flops: float = 0, ceiling: float = 0) -> None:
    """The first entry is ours; each other is shown with how many times longer it takes."""
    (own_name, own), *others = seconds.items()
    cells = [f"{name:<12}{own_name} {own:.4g} s"]
    if ceiling:
        cells.append(f"{flops / ceiling / own:.0%} of {ceiling / 1e9:.0f} GFLOP/s")
    cells += [f"{peer} {value:.4g} s ({value / own:.2f}x)" for peer, value in others]
    print(" | ".join(cells), flush=True)
