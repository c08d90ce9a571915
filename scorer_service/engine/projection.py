"""A linear layer, on the fastest matrix product that torch has for its device and precision."""

import functools
import logging
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from scorer_service.engine.device import has_bfloat16

logger = logging.getLogger(__name__)

Product = Literal["oneDNN", "FBGEMM", "linear"]
# oneDNN picks a weight layout for a typical number of rows; it serves all others as well.
PACKING_ROWS = 256
HALF_STEP = 2**-25  # Rounding to fp16 moves a weight that was stored in 16 bits by at most this.


class Projection(nn.Module):
    """It takes any precision, and can apply a gated MLP's steps to its output."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        compact: bool = False,
        product: Product | None = None,
    ) -> None:
        super().__init__()
        self.dtype, weight = weight.dtype, weight.detach()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else bias.clone()
        self._weight, self._halved = weight, None
        if not weight.is_cpu:
            return
        product = product or _fastest_product(weight, compact)
        if product == "FBGEMM":  # It widens each block of weights as it reads it, to fp32.
            wide_bias = None if bias is None else bias.float()
            self._halved = torch.ops.quantized.linear_prepack_fp16(weight.float(), wide_bias)
            self._weight = weight.new_empty(0)
        elif product == "oneDNN":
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


def _fastest_product(weight: Tensor, compact: bool) -> Product:
    dtype = weight.dtype
    emulated = dtype == torch.bfloat16 and not has_bfloat16(weight.device)
    wants_half = emulated or (compact and dtype == torch.float32)
    if wants_half and _fits_half(weight) and _works("FBGEMM", dtype):
        return "FBGEMM"
    if torch.backends.mkldnn.is_available() and not emulated and _works("oneDNN", dtype):
        return "oneDNN"
    return "linear"


@functools.cache
def _works(product: Product, dtype: torch.dtype) -> bool:
    """These operations are private to torch, so any release may change or remove them."""
    # Small whole numbers, whose products are exact in every precision.
    values = torch.randint(-2, 3, (4, 32, 32), generator=torch.Generator().manual_seed(0))
    weight, biases, x, times = values.to(dtype)
    x, times = x[None], times[None]
    try:
        for bias in (None, biases[0]):
            layer, y = Projection(weight, bias, product=product), linear(x, weight, bias)
            torch.testing.assert_close(
                [layer.weight, layer(x), layer(x, with_silu=True), layer(x, times=times)],
                [weight, y, silu(y), y * times],
            )
    except Exception as error:
        logger.warning(
            "linear layers run more slowly, because torch's %s product failed its check: %s",
            product,
            " ".join(str(error).split())[:300],
        )
        return False
    return True


def _fits_half(weight: Tensor) -> bool:
    has_kernel = torch.backends.quantized.engine in ("x86", "fbgemm")
    rounding = (part.half().float().sub_(part).abs_().max() for part in weight.split(128))
    return has_kernel and all(error <= HALF_STEP for error in rounding)
