"""Checks that layers compute the same after an adapter is merged as PEFT computed before.

Each layer gets the input that it had before, so rounding does not add up from layer to layer.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from scorer_service.errors import SetupError

TOKENS = 16
# As a share of a layer's largest output, beyond the rounding of its precision.
TOLERANCE, ROUNDING_STEPS = 1e-4, 8


class Call(NamedTuple):
    layer: str
    args: Any
    kwargs: Any
    output: Any


@torch.no_grad()
def record_layers(adapted: Any, model: Any, names: Iterable[str]) -> list[Call]:
    """Runs `adapted`, and keeps what these layers of the `model` inside it took and gave."""
    calls = []

    def record(name: str, _: Any, *call: Any) -> None:
        calls.append(Call(name, *tree_map_only(Tensor, Tensor.clone, call)))

    hooks = [
        model.get_submodule(name).register_forward_hook(partial(record, name), with_kwargs=True)
        for name in names
    ]
    ids = torch.arange(TOKENS, device=model.device)
    adapted(input_ids=ids[None], use_cache=False)
    for hook in hooks:
        hook.remove()
    return calls


@torch.no_grad()
def check_layers(merged: Any, calls: Iterable[Call]) -> None:
    tolerance = TOLERANCE + ROUNDING_STEPS * torch.finfo(merged.dtype).eps
    for name, args, kwargs, output in calls:
        # A router also returns which experts it picks, and rounding can change that.
        expected = tree_leaves(output)[0].nan_to_num()
        found = tree_leaves(merged.get_submodule(name)(*args, **kwargs))[0].nan_to_num()
        if (found - expected).abs().max() > tolerance * expected.abs().max():
            raise SetupError(
                f"the adapter cannot be merged: {name} would not compute what it does in PEFT"
            )
