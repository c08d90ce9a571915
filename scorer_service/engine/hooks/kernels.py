"""The optional GPU kernels, and how to do without each of them."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from scorer_service.engine.hooks.delta_rule import DeltaRule, fla_delta_rule, torch_delta_rule


class Kernels(NamedTuple):
    packed_attention: bool
    delta_rule: DeltaRule

    @classmethod
    def for_model(cls, model: Any) -> "Kernels":
        packed = model.device.type == "cuda" and model.dtype == torch.bfloat16
        recurrent = "linear_attention" in (
            getattr(model.config.get_text_config(), "layer_types", None) or ()
        )
        has_fla = packed and recurrent and importlib.util.find_spec("fla")
        return cls(packed, fla_delta_rule if has_fla else torch_delta_rule)

    @property
    def uses_fla(self) -> bool:
        return self.delta_rule is fla_delta_rule

    @property
    def names(self) -> list[str]:
        used = {"flash-linear-attention": self.uses_fla, "packed attention": self.packed_attention}
        return [name for name in used if used[name]]

    def steps_down(self) -> list["Kernels"]:
        """These kernels, then all but one of them, then none."""
        rules = self.delta_rule, torch_delta_rule
        steps = (Kernels(on, rule) for on in (self.packed_attention, False) for rule in rules)
        return list(dict.fromkeys(steps))


def unbind_fla(model: Any) -> Callable[[], None]:
    """Make transformers use its own delta rule for this family. The result undoes that.

    On import, it wraps those functions so that they call flash-linear-attention instead.
    """
    names = vars(sys.modules[type(model).__module__])
    bound = {name: f for name, f in names.items() if "delta_rule" in name and callable(f)}
    names.update({name: _unwrapped(function) for name, function in bound.items()})
    return lambda: names.update(bound)


def _unwrapped(function: Any) -> Any:
    if isinstance(function, torch.nn.Module):  # The kernels package, if installed, adds this layer.
        function = inspect.getclosurevars(function.forward).nonlocals.get("func", function)
    return inspect.unwrap(function)
