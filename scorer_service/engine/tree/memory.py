"""What later tokens need from a stretch of computed ones."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scorer_service.engine.device import forward_pass


class Carry(NamedTuple):
    """What a recurrent layer hands from one token to the next, in that layer's own form."""

    value: Any
    nbytes: int


@dataclass
class Memory:
    """Tensors here are never written to, and own their storage, so dropping one frees it."""

    # One piece for each chunk: [tokens, the keys and values of all layers side by side].
    pieces: list[Tensor] = field(default_factory=list)
    carries: dict[int, Carry] = field(default_factory=dict)  # By layer, after the last token.

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for piece in self.pieces) + sum(
            carry.nbytes for carry in self.carries.values()
        )

    @forward_pass()
    def split(self, tokens: int) -> tuple["Memory | None", "Memory"]:
        """Cut after `tokens`. The front is None where that would need a carry that was not kept."""
        front, back = Memory(), Memory(carries=self.carries)
        for piece in self.pieces:
            if tokens >= len(piece):
                front.pieces.append(piece)
            elif tokens <= 0:
                back.pieces.append(piece)
            else:
                front.pieces.append(piece[:tokens].clone())
                back.pieces.append(piece[tokens:].clone())
            tokens -= len(piece)
        return None if self.carries else front, back


def owned_parts(source: Tensor, lengths: list[int]) -> list[Tensor]:
    """Split the rows into tensors that own their storage, in one operation of the device."""
    parts = [source.new_empty(length, *source.shape[1:]) for length in lengths]
    torch.split_with_sizes_copy(source, lengths, out=parts)
    return parts
