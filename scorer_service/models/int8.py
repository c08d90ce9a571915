"""Rewrites a model's linear layers to 8-bit products, on oneDNN.

One scale for each token is all that the fast kernel takes, and a few huge channels would use up its
range. So each input is centred, balanced against the weights, and rotated; the weights undo that.
"""

import math
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from scorer_service.engine.projection import PACKING_ROWS, Projection
from scorer_service.errors import SetupError

ROTATED_CHANNELS = 64
PAIR = torch.tensor([[1.0, 1.0], [1.0, -1.0]])  # Its Kronecker powers are Hadamard matrices.
FEWEST_SAMPLE_TOKENS = 3  # The first is left out, and a spread needs two.
ZERO = 128  # The kernel takes unsigned inputs.


def has_int8_hardware() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_vnni", "avx_vnni", "amx_int8"))


class Int8Projection(nn.Module):
    """It stands for a Projection, and is a plain one until `quantise` has run."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.dtype, self.bias = weight.dtype, None if bias is None else bias.detach()
        self.out_features, self.in_features = weight.shape
        self.weight = weight.detach()
        self.seen: Tensor | None = None  # Its last input.
        self._product: tuple[_SharedProduct, slice] | None = None

    def take_from(self, product: "_SharedProduct", start: int) -> None:
        self._product = product, slice(start, start + self.out_features)
        self.weight, self.seen = self.weight.new_empty(0), None

    def forward(self, x: Tensor, with_silu: bool = False, times: Tensor | None = None) -> Tensor:
        if self._product:
            product, columns = self._product
            y = product(x, columns)
        else:
            self.seen, y = x, linear(x.to(self.dtype), self.weight, self.bias)
        return silu(y, inplace=True) if with_silu else y if times is None else y.mul_(times)


class _SharedProduct:
    """One product for all the layers that read the same tensor."""

    def __init__(self, samples: Tensor, layers: list[Int8Projection], levels: int) -> None:
        self._dtype = dtype = layers[0].dtype
        weight = torch.cat([layer.weight for layer in layers]).float()
        bias = torch.cat(
            [torch.zeros(m.out_features) if m.bias is None else m.bias.float() for m in layers]
        )
        rows = samples.flatten(0, -2)[1:].float()  # The first token is unlike all others.
        # A channel that was quiet in the sample may not be so on other texts.
        weight_size, spread = (
            size + 0.25 * size.median() + 1e-9 for size in (weight.norm(dim=0), rows.std(0))
        )
        self._gain = (weight_size / spread).sqrt_().to(dtype)
        self._shift = (-rows.mean(0) * self._gain).to(dtype)
        self._block = math.gcd(weight.shape[1], ROTATED_CHANNELS)
        signs = reduce(torch.kron, [PAIR] * int(math.log2(self._block)), torch.ones(1, 1))
        self._rotate = Projection(signs.to(dtype), None)

        weight /= self._gain
        self._bias = (bias - weight @ self._shift.float()).to(dtype)
        blocks = weight.view(-1, self._block)
        weight = Projection(signs / self._block, None).forward(blocks).view_as(weight)
        self._scales = weight.abs().amax(1).div_(levels).add_(1e-20)
        self._packed = _pack(weight.div_(self._scales[:, None]).round_().to(torch.int8))
        self._zeros = torch.zeros_like(self._scales, dtype=torch.long)
        self._last: tuple[Tensor, Tensor, Tensor] | None = None
        self._readers = self._left = len(layers)

    def __call__(self, x: Tensor, columns: slice) -> Tensor:
        if not self._last or self._last[0] is not x:
            self._last, self._left = (x, *self._compute(x)), self._readers
        (_, y, scale), self._left = self._last, self._left - 1
        if not self._left:
            self._last = None
        return torch.addcmul(self._bias[columns], y[:, columns], scale).view(*x.shape[:-1], -1)

    def _compute(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The product as [rows, outputs], and the scale that each row still needs as [rows, 1]."""
        balanced = torch.addcmul(self._shift, x.to(self._dtype), self._gain)
        rotated = self._rotate.forward(balanced.reshape(-1, self._block)).view(-1, x.shape[-1])
        scale = rotated.abs().amax(1, keepdim=True).div_(126).add_(1e-20)
        whole = rotated.div_(scale).round_().to(torch.int8).view(torch.uint8).bitwise_xor_(ZERO)
        return _product(whole, self._packed, self._scales, self._zeros, self._dtype), scale


@torch.inference_mode()
def quantise(model: Any, tokens: int) -> None:
    """The model's last pass, of so many tokens, shows how large each channel tends to be."""
    levels, layers = _exact_levels(), [m for m in model.modules() if isinstance(m, Int8Projection)]
    readers: dict[int, list[Int8Projection]] = {}
    for layer in layers:
        if layer.seen is not None and layer.seen[..., 0].numel() >= tokens:
            readers.setdefault(id(layer.seen), []).append(layer)
        else:  # It runs on few tokens, so it stays as it is.
            layer.weight = layer.weight.clone()
    for same in readers.values():
        assert same[0].seen is not None
        product, start = _SharedProduct(same[0].seen, same, levels), 0
        for layer in same:
            layer.take_from(product, start)
            start += layer.out_features


def _exact_levels() -> int:
    """Without VNNI, sums of two products can overflow 16 bits unless the weights take only 7."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(200, 256, (37, 256), generator=generator, dtype=torch.uint8)
    signs = torch.randint(2, (64, 256), generator=generator) * 2 - 1
    for levels in (127, 63):
        weight = (signs * levels).to(torch.int8)
        found = _product(x, _pack(weight), torch.ones(64), torch.zeros(64).long(), torch.float32)
        if torch.equal(found.long(), (x.long() - ZERO) @ weight.long().T):
            return levels
    raise SetupError("this CPU's 8-bit products are not exact; use SCORER_DTYPE=auto")


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.onednn.qlinear_prepack(weight, [PACKING_ROWS, weight.shape[1]])
    return packed


def _product(
    x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, dtype: torch.dtype
) -> Tensor:
    y: Tensor = torch.ops.onednn.qlinear_pointwise(
        x, 1.0, ZERO, packed, scales, zeros, None, 1.0, 0, dtype, "none", [], ""
    )
    return y
