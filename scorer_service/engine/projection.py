"""A linear layer, on the fastest matrix product that torch has for its device and precision."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from scorer_service.engine.device import has_bfloat16

# oneDNN picks a weight layout for a typical number of rows; it serves all others as well.
PACKING_ROWS = 256
HALF_STEP = 2**-25  # Rounding to fp16 moves a weight that was stored in 16 bits by at most this.


class Projection(nn.Module):
    """It takes any precision, and can apply a gated MLP's steps to its output."""

    def __init__(self, weight: Tensor, bias: Tensor | None, compact: bool = False) -> None:
        super().__init__()
        self.dtype, weight = weight.dtype, weight.detach()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.clone()
        self._weight, self._halved = weight, None
        emulated = self.dtype == torch.bfloat16 and not has_bfloat16(weight.device)
        if not weight.is_cpu:
            return
        if (emulated or (compact and self.dtype == torch.float32)) and _fits_half(weight):
            # FBGEMM widens each block of weights as it reads it, and multiplies in fp32.
            wide_bias = None if bias is None else bias.float()
            self._halved = torch.ops.quantized.linear_prepack_fp16(weight.float(), wide_bias)
            self._weight = weight.new_empty(0)
        elif torch.backends.mkldnn.is_available() and not emulated:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, PACKING_ROWS)
        else:
            self._weight = weight.clone()

    @functools.cached_property
    def weight(self) -> Tensor:
        """For the few models that reach past a layer."""
        dense: Tensor = (
            self._weight.to_dense()
            if self._halved is None
            else torch.ops.quantized.linear_unpack_fp16(self._halved)[0]
        )
        return dense.to(self.dtype)

    def forward(self, x: Tensor, with_silu: bool = False, times: Tensor | None = None) -> Tensor:
        x, weight, bias = x.to(self.dtype), self._weight, self.bias
        y: Tensor
        if weight.is_mkldnn:
            product = torch.ops.mkldnn._linear_pointwise
            step = "swish" if with_silu else "none"
            fused: Tensor = (
                product(x, weight, bias, step, [], "")
                if times is None
                else product.binary(x, times, weight, bias, "mul")
            )
            return fused
        if self._halved is None:
            y = linear(x, weight, bias)
        else:
            y = torch.ops.quantized.linear_dynamic_fp16(x.float(), self._halved).to(self.dtype)
        return silu(y, inplace=True) if with_silu else y if times is None else y.mul_(times)


def _fits_half(weight: Tensor) -> bool:
    has_kernel = torch.backends.quantized.engine in ("x86", "fbgemm")
    rounding = (part.half().float().sub_(part).abs_().max() for part in weight.split(128))
    return has_kernel and all(error <= HALF_STEP for error in rounding)
