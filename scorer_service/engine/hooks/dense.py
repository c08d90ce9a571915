"""Faster stand-ins for the modules that act token by token. Each is tried before it is used."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from scorer_service.engine.device import has_bfloat16

# oneDNN picks a weight layout for a typical number of rows; it serves all others as well.
PACKING_ROWS = 256
# The gate, the input and the output of a gated MLP. One name for the first two means one matrix.
MLP_NAMES = [
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "gate_up_proj", "down_proj"),
    ("input_linear", "input_linear", "output_linear"),
    ("w1", "w3", "w2"),
]


class Projection(nn.Module):
    """A linear layer that takes any precision, and can apply a gated MLP's steps to its output."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.dtype = weight.dtype
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.clone()
        self._emulated = weight.dtype == torch.bfloat16 and not has_bfloat16(weight.device)
        packs = weight.is_cpu and torch.backends.mkldnn.is_available() and not self._emulated
        pack = torch.ops.mkldnn._reorder_linear_weight
        self._weight = pack(weight.detach(), PACKING_ROWS) if packs else weight.detach()

    @functools.cached_property
    def weight(self) -> Tensor:
        """For the few models that reach past a layer."""
        dense: Tensor = self._weight.to_dense()
        return dense

    def forward(self, x: Tensor, with_silu: bool = False, times: Tensor | None = None) -> Tensor:
        x, weight, bias = x.to(self.dtype), self._weight, self.bias
        if weight.is_mkldnn:
            product: Callable[..., Tensor] = torch.ops.mkldnn._linear_pointwise
            if times is None:
                y = product(x, weight, bias, "swish" if with_silu else "none", [], "")
            else:
                y = torch.ops.mkldnn._linear_pointwise.binary(x, times, weight, bias, "mul")
            return y
        if self._emulated:  # The arithmetic of bf16 hardware, at nearly the speed of fp32.
            y = linear(x.float(), weight.float(), None if bias is None else bias.float()).to(
                x.dtype
            )
        else:
            y = linear(x, weight, bias)
        return silu(y, inplace=True) if with_silu else y if times is None else y.mul_(times)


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
        self._scale, self._eps, self.dtype = scale, eps, dtype

    def forward(self, x: Tensor) -> Tensor:
        x = x.float()
        if not x.is_cpu:
            return torch.rms_norm(x, self._scale.shape, self._scale, self._eps).to(self.dtype)
        # On a CPU rms_norm is not fused, and writes more temporaries than this.
        factor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        factor.div_(x.shape[-1]).add_(self._eps).rsqrt_()
        return torch.mul(x, factor).mul_(self._scale).to(self.dtype)


@torch.no_grad()
def speed_up(decoder: nn.Module) -> None:
    for stand_in in (_gated_mlp, _projection, _rms_norm):
        replace_modules(decoder, stand_in)


def replace_modules(parent: nn.Module, stand_in: Callable[[Any], nn.Module | None]) -> None:
    for name in [name for name, _ in parent.named_children()]:  # Each is freed as it is replaced.
        if (new := stand_in(getattr(parent, name))) is None:
            replace_modules(getattr(parent, name), stand_in)
        else:
            setattr(parent, name, new)


def _is_plain_linear(module: object) -> bool:
    """Quantised layers are of other classes."""
    return type(module) is nn.Linear and module.weight.dtype in (torch.float32, torch.bfloat16)


def _projection(module: Any) -> Projection | None:
    return Projection(module.weight, module.bias) if _is_plain_linear(module) else None


def _gated_mlp(module: nn.Module) -> GatedMlp | None:
    linears: Any = {name: m for name, m in module.named_children() if _is_plain_linear(m)}
    if not (names := next((n for n in MLP_NAMES if set(n) == set(linears)), None)):
        return None
    gate, up, down = ((linears[name].weight, linears[name].bias) for name in names)
    if names[0] == names[1]:
        gate, up = zip(*((None, None) if x is None else x.chunk(2) for x in gate), strict=True)
    mlp = GatedMlp(Projection(*gate), Projection(*up), Projection(*down))
    return mlp if _agree(module, mlp, gate[0][None, :1].repeat(1, 2, 1)) else None


def _rms_norm(module: Any) -> RmsNorm | None:
    weight = getattr(module, "weight", None) if type(module).__name__.endswith("RMSNorm") else None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.dim() != 1 or eps is None:
        return None
    ones = torch.ones_like(weight[None, None], dtype=torch.float32)
    # Asked of the module itself, as some add 1 to their weights.
    norm = RmsNorm(module(ones * 2**20).flatten().float(), eps, weight.dtype)
    return norm if _agree(module, norm, ones.to(weight.dtype)) else None


def _agree(module: nn.Module, stand_in: nn.Module, like: Tensor) -> bool:
    if like.is_meta:
        return True
    x = torch.randn(like.shape, generator=torch.Generator().manual_seed(0)).to(like)
    try:
        expected = module(x)
    except TypeError:  # It takes more than one input.
        return False
    roundings = 4 * torch.finfo(like.dtype).eps + 1e-5
    if not isinstance(expected, Tensor):
        return False
    return bool((stand_in(x) - expected).float().norm() <= roundings * expected.float().norm())
