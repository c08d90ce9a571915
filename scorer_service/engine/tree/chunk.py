"""The part of the tree that one forward pass computes, packed into rows without padding."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from scorer_service.engine.tree.memory import RecurrentState
from scorer_service.engine.tree.prefix_tree import Node


@dataclass(eq=False)
class Segment:
    """A node's next uncomputed tokens, at rows start:stop of the chunk."""

    node: Node
    start: int
    stop: int
    # Whether anything after this chunk needs its memory.
    keep: bool = False
    # Filled layer by layer, if kept.
    recurrent: dict[int, RecurrentState] = field(default_factory=dict)

    @property
    def length(self) -> int:
        return self.stop - self.start


class Chunk:
    def __init__(self, lengths: dict[Node, int]) -> None:
        """`lengths` lists parents before children, and a child only once its ancestors finish."""
        self.segments: dict[Node, Segment] = {}
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.reading: list[Segment] = []
        for node, length in lengths.items():
            row, first = len(self.token_ids), node.computed
            segment = self.segments[node] = Segment(node, row, row + length)
            self.token_ids += node.tokens[first : first + length]
            self.positions += range(node.position + first, node.position + first + length)
            if node.read is not None and first + length == len(node.tokens):
                self.reading.append(segment)

        # Children first. A hold ends in this chunk if its read is taken, or its child is let go.
        ending = {segment.node: 1 for segment in self.reading}
        for node, segment in reversed(self.segments.items()):
            outlives = node.holds.total() > ending.get(node, 0)
            segment.keep = node.reusable or outlives
            if not outlives and node.parent is not None:
                ending[node.parent] = ending.get(node.parent, 0) + len(node.holds)


def plan_tokens(read_nodes: Iterable[Node], budget: int, lengths: dict[Node, int]) -> int:
    """Add to `lengths` up to `budget` tokens that lead to these reads, depth first; count them."""
    left, covered = budget, set[Node]()
    for read_node in read_nodes:
        new = list(itertools.takewhile(lambda node: node not in covered, read_node.lineage()))
        covered.update(new)
        for node in reversed(new):
            planned = lengths.get(node, 0)
            if taken := min(node.uncomputed - planned, left):
                lengths[node] = planned + taken
                left -= taken
            if not left:
                return budget
    return budget - left
