"""Faster stand-ins for the modules that act token by token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from scorer_service.engine.projection import Projection


class GatedMlp(nn.Module):
    def __init__(self, gate: Projection, up: Projection, down: Projection) -> None:
        super().__init__()
        self.gate, self.up, self.down = gate, up, down
        self.rows: Tensor | None = None  # If set, the only tokens whose output matters.

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states if self.rows is None else hidden_states[:, self.rows]
        y = self.down.forward(self.up.forward(x, times=self.gate.forward(x, with_silu=True)))
        if self.rows is None:
            return y
        return y.new_zeros(hidden_states.shape).index_copy_(1, self.rows, y)


class RmsNorm(nn.Module):
    def __init__(self, scale: Tensor, eps: float, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self._eps, self.dtype = scale, eps, dtype

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if not x.is_cpu:
            return torch.rms_norm(x, self.weight.shape, self.weight, self._eps).to(self.dtype)
        # On a CPU rms_norm is not fused, and writes more temporaries than this.
        factor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        factor.div_(x.shape[-1]).add_(self._eps).rsqrt_()
        return torch.mul(x, factor).mul_(self.weight).to(self.dtype)


def replace_modules(parent: nn.Module, stand_in: Callable[[Any], nn.Module | None]) -> None:
    for name in [name for name, _ in parent.named_children()]:  # Each is freed as it is replaced.
        if (new := stand_in(getattr(parent, name))) is None:
            replace_modules(getattr(parent, name), stand_in)
        else:
            setattr(parent, name, new)
