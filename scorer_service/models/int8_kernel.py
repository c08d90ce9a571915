"""oneDNN's 8-bit matrix product, and its packed weights as bytes that can be stored."""

import ctypes
import functools

import torch
from torch import Tensor

from scorer_service.engine.projection import PACKING_ROWS
from scorer_service.errors import SetupError

ZERO = 128  # The kernel takes unsigned inputs.


class OtherLayout(Exception):
    """The bytes were packed for another kind of CPU."""


def has_int8_hardware() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_vnni", "avx_vnni", "amx_int8"))


def product(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, dtype: torch.dtype) -> Tensor:
    y: Tensor = torch.ops.onednn.qlinear_pointwise(
        x, 1.0, ZERO, packed, scales, zeros, None, 1.0, 0, dtype, "none", [], ""
    )
    return y


def exact_levels() -> int:
    """Without VNNI, sums of two products can overflow 16 bits unless the weights take only 7."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(200, 256, (37, 256), generator=generator, dtype=torch.uint8)
    signs = torch.randint(2, (64, 256), generator=generator) * 2 - 1
    for levels in (127, 63):
        weight = (signs * levels).to(torch.int8)
        try:
            packed = from_bytes(*to_bytes(weight), *weight.shape)
            found = product(x, packed, torch.ones(64), torch.zeros(64).long(), torch.float32)
        except Exception as error:  # These operations are private to torch.
            raise SetupError(f"torch's 8-bit product failed its check: {error!r:.200}") from error
        if torch.equal(found.long(), (x.long() - ZERO) @ weight.long().T):
            return levels
    raise SetupError("this CPU's 8-bit products are not exact; use SCORER_DTYPE=auto")


def to_bytes(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The packed weight and a description of its layout. Packing takes 4 s for each GB."""
    packed = _pack(weight)
    content = torch.empty(torch.ops.mkldnn._nbytes(packed), dtype=torch.uint8)
    ctypes.memmove(content.data_ptr(), torch.ops.mkldnn.data_ptr(packed), len(content))
    return content, _layout(packed)


def from_bytes(content: Tensor, layout: Tensor, outputs: int, inputs: int) -> Tensor:
    packed = _blank(outputs, inputs).clone()
    if not torch.equal(_layout(packed), layout) or torch.ops.mkldnn._nbytes(packed) != len(content):
        raise OtherLayout
    ctypes.memmove(torch.ops.mkldnn.data_ptr(packed), content.data_ptr(), len(content))
    return packed


def release_blanks() -> None:
    _blank.cache_clear()


@functools.cache
def _blank(outputs: int, inputs: int) -> Tensor:
    return _pack(torch.zeros(outputs, inputs, dtype=torch.int8))


def _layout(packed: Tensor) -> Tensor:
    layout: Tensor = torch.ops.mkldnn._get_mkldnn_serialized_md(packed)
    return layout


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.onednn.qlinear_prepack(weight, [PACKING_ROWS, weight.shape[1]])
    return packed
