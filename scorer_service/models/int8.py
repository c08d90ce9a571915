"""Rewrites a model's linear layers to 8-bit products, on oneDNN.

One scale for each token is all that the fast kernel takes, and a few huge channels would use up its
range. So each input is centred, balanced against the weights, and rotated; the weights undo that.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from scorer_service.engine.hooks.dense import replace_modules
from scorer_service.engine.projection import Projection
from scorer_service.models import int8_kernel as kernel

ROTATED_CHANNELS = 64
PAIR = torch.tensor([[1.0, 1.0], [1.0, -1.0]])  # Its Kronecker powers are Hadamard matrices.
FEWEST_SAMPLE_TOKENS = 3  # The first is left out, and a spread needs two.
BITS = {torch.bfloat16: torch.int16, torch.float32: torch.int32}


class Quantised(NamedTuple):
    """The weights of all the layers that read one tensor, one below the other."""

    packed: Tensor  # The bytes of [outputs, inputs] in int8, as the kernel reads them.
    layout: Tensor
    scales: Tensor  # [outputs]
    bias: Tensor  # [outputs]
    gain: Tensor  # [inputs]
    shift: Tensor  # [inputs]


class Int8Projection(nn.Module):
    """It stands for a Projection, and is a plain one until `install` has run."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        """`dtype` is that of its output. The weight stays as it is stored, and is not yet read."""
        super().__init__()
        self.dtype, self.bias = dtype, None if bias is None else bias.detach().to(dtype)
        self.out_features, self.in_features = weight.shape
        self.weight = weight.detach()
        self.watched = False
        self.seen: Tensor | None = None  # Its last input while it was watched.
        self._product: tuple[_SharedProduct, slice] | None = None

    def take_from(self, product: "_SharedProduct", start: int) -> None:
        self._product = product, slice(start, start + self.out_features)
        self.weight, self.seen = self.weight.new_empty(0), None

    def forward(self, x: Tensor, with_silu: bool = False, times: Tensor | None = None) -> Tensor:
        if self._product:
            product, columns = self._product
            y = product(x, columns)
        else:
            self.seen = x if self.watched else self.seen
            y = linear(x.to(self.dtype), self.weight.to(self.dtype), self.bias)
        return silu(y, inplace=True) if with_silu else y if times is None else y.mul_(times)


class _SharedProduct:
    """One product for all the layers that read the same tensor."""

    def __init__(self, quantised: Quantised, readers: int) -> None:
        shape = len(quantised.scales), len(quantised.gain)
        self._packed = kernel.from_bytes(quantised.packed, quantised.layout, *shape)
        # Copies, so that no file stays mapped.
        self._scales, self._bias, self._gain, self._shift = (x.clone() for x in quantised[2:])
        self._dtype = self._gain.dtype
        self._rotate = Projection(_hadamard(len(self._gain)).to(self._dtype), None)
        self._zeros = torch.zeros_like(self._scales, dtype=torch.long)
        self._last: tuple[Tensor, Tensor, Tensor] | None = None
        self._readers = self._left = readers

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
        blocks = balanced.reshape(-1, self._rotate.in_features)
        rotated = self._rotate.forward(blocks).view(-1, x.shape[-1])
        # Without their signs, floats sort as their bits do, and integers compare much faster.
        integer = BITS[self._dtype]
        bits = blocks.view(integer).view_as(rotated)
        torch.bitwise_and(rotated.view(integer), torch.iinfo(integer).max, out=bits)
        scale = bits.amax(1, keepdim=True).view(self._dtype).div_(126).add_(1e-20)
        whole = rotated.div_(scale).round_().to(torch.int8).view(torch.uint8)
        whole ^= kernel.ZERO
        return kernel.product(whole, self._packed, self._scales, self._zeros, self._dtype), scale


@contextlib.contextmanager
def watching(model: Any) -> Iterator[None]:
    """The last pass in the block shows `quantised_groups` how large each channel tends to be."""
    for layer in _layers(model).values():
        layer.watched = True
    yield
    for layer in _layers(model).values():
        layer.watched = False


def quantised_groups(model: Any, tokens: int) -> Iterator[tuple[list[str], Quantised]]:
    """With the layers' names. One that saw fewer tokens than the pass had is left out."""
    levels, layers, readers = kernel.exact_levels(), _layers(model), dict[int, list[str]]()
    for name, layer in layers.items():
        if layer.seen is not None and layer.seen[..., 0].numel() >= tokens:
            readers.setdefault(id(layer.seen), []).append(name)
    for names in readers.values():
        yield names, _quantise([layers[name] for name in names], levels)


@torch.inference_mode()
def install(model: Any, names: list[str], quantised: Quantised) -> None:
    product, start = _SharedProduct(quantised, len(names)), 0
    for layer in map(model.get_submodule, names):
        layer.take_from(product, start)
        start += layer.out_features


def leave_the_rest(model: Any) -> None:
    """They run on few tokens, so 8 bits would save little."""

    def plain(layer: Any) -> Projection | None:
        is_left = isinstance(layer, Int8Projection) and layer.weight.numel()
        return Projection(layer.weight.to(layer.dtype), layer.bias, True) if is_left else None

    replace_modules(model, plain)
    kernel.release_blanks()


def _layers(model: Any) -> dict[str, Int8Projection]:
    return {name: m for name, m in model.named_modules() if isinstance(m, Int8Projection)}


def _hadamard(channels: int) -> Tensor:
    block = math.gcd(channels, ROTATED_CHANNELS)
    return reduce(torch.kron, [PAIR] * int(math.log2(block)), torch.ones(1, 1))


@torch.inference_mode()
def _quantise(layers: list[Int8Projection], levels: int) -> Quantised:
    dtype, samples = layers[0].dtype, layers[0].seen
    assert samples is not None
    weight = torch.cat([layer.weight for layer in layers]).float()
    bias = torch.cat(
        [torch.zeros(m.out_features) if m.bias is None else m.bias.float() for m in layers]
    )
    rows = samples.flatten(0, -2)[1:].float()  # The first token is unlike all others.
    # A channel that was quiet in the sample may not be so on other texts.
    weight_size, spread = (
        size + 0.25 * size.median() + 1e-9 for size in (weight.norm(dim=0), rows.std(0))
    )
    gain = (weight_size / spread).sqrt_().to(dtype)
    shift = (-rows.mean(0) * gain).to(dtype)
    weight /= gain
    bias = (bias - weight @ shift.float()).to(dtype)
    signs = _hadamard(weight.shape[1])
    weight = (
        Projection(signs / len(signs), None).forward(weight.view(-1, len(signs))).view_as(weight)
    )
    scales = weight.abs().amax(1).div_(levels).add_(1e-20)
    whole = weight.div_(scales[:, None]).round_().to(torch.int8)
    return Quantised(*kernel.to_bytes(whole), scales, bias, gain, shift)
