"""Cuts planned work into chunks that fit in memory."""

import bisect
from dataclasses import dataclass

from scorer_service.engine.tree.chunk import Chunk
from scorer_service.engine.tree.memory import Memory
from scorer_service.engine.tree.prefix_tree import Node

# Held at once: of a token's keys and values, and of a segment's carry in the layer that is running.
KEY_COPIES, CARRY_COPIES = 3, 6
# One segment may always have so many, as fewer would save almost nothing.
FEWEST_TOKENS = 16


@dataclass
class ChunkSize:
    most_bytes: float
    most_lookups: int
    activation_bytes: int  # For each token.
    # Each model stores these in its own way, so they are measured on what it keeps.
    key_bytes: int = 0  # For each token, the keys and values of all layers.
    layer_carry_bytes: int = 0  # The largest of one layer.
    carry_bytes: int = 0  # Of all layers.

    def measure(self, memory: Memory) -> None:
        piece, carries = memory.pieces[-1], [carry.nbytes for carry in memory.carries.values()]
        self.key_bytes = max(self.key_bytes, piece.nbytes // len(piece))
        self.layer_carry_bytes = max([self.layer_carry_bytes, *carries])
        self.carry_bytes = max(self.carry_bytes, sum(carries))

    def take_chunk(self, lengths: dict[Node, int]) -> Chunk:
        """Remove from the front of `lengths` as much as fits."""
        if not self._fits(chunk := Chunk(lengths)):
            fewest = min(next(iter(lengths.values())), FEWEST_TOKENS)
            more = bisect.bisect(
                range(fewest + 1, len(chunk.token_ids)),
                False,
                key=lambda tokens: not self._fits(_first_tokens(lengths, tokens)),
            )
            chunk = _first_tokens(lengths, fewest + more)
        for node, segment in chunk.segments.items():
            lengths[node] -= segment.length
            if not lengths[node]:
                del lengths[node]
        return chunk

    def _fits(self, chunk: Chunk) -> bool:
        nbytes = (
            len(chunk.token_ids) * (self.activation_bytes + KEY_COPIES * self.key_bytes)
            + len(chunk.segments) * CARRY_COPIES * self.layer_carry_bytes
            + len(chunk.kept) * self.carry_bytes
        )
        return nbytes <= self.most_bytes and len(chunk.finishing) <= self.most_lookups


def _first_tokens(lengths: dict[Node, int], tokens: int) -> Chunk:
    taken = {}
    for node, length in lengths.items():
        taken[node] = min(length, tokens)
        if not (tokens := tokens - taken[node]):
            break
    return Chunk(taken)
