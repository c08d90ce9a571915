"""The part of the tree that one forward pass computes, packed into rows without padding."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

from scorer_service.engine.tree.memory import Carry
from scorer_service.engine.tree.prefix_tree import Node


@dataclass(eq=False)
class Segment:
    """A node's next uncomputed tokens, at rows start:stop of the chunk."""

    node: Node
    start: int
    stop: int
    keep: bool = False  # Whether anything after this chunk needs its memory.
    carries: dict[int, Carry] = field(default_factory=dict)  # Filled layer by layer, if kept.

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def position(self) -> int:
        return self.node.position + self.node.computed


class Chunk:
    def __init__(self, lengths: dict[Node, int]) -> None:
        """`lengths` lists parents before children, and a child only once its ancestors finish."""
        self.depth = next(iter(lengths)).depth
        self.segments: dict[Node, Segment] = {}
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.finishing: list[Segment] = []  # Those that reach a lookup.
        for node, length in lengths.items():
            row, first = len(self.token_ids), node.computed
            segment = self.segments[node] = Segment(node, row, row + length)
            self.token_ids += node.tokens[first : first + length]
            self.positions += range(segment.position, segment.position + length)
            if node.lookup is not None and length == node.uncomputed:
                self.finishing.append(segment)

        # Children first. A hold ends in this chunk if its lookup is taken, or its child is let go.
        ending = {segment.node: 1 for segment in self.finishing}
        for node, segment in reversed(self.segments.items()):
            outlives = node.holds.total() > ending.get(node, 0)
            segment.keep = node.reusable or outlives
            if not outlives and node.parent is not None:
                ending[node.parent] = ending.get(node.parent, 0) + len(node.holds)
        self.kept = [segment for segment in self.segments.values() if segment.keep]

    def before(self, segment: Segment) -> Segment | Node | None:
        """What ends with the token before it: a segment, a node's memory, or nothing."""
        if segment.node.computed:
            return segment.node
        above = segment.node.above
        return above and self.segments.get(above, above)


def plan_tokens(targets: Iterable[Node], budget: int, lengths: dict[Node, int]) -> int:
    """Add to `lengths` up to `budget` tokens that lead to these nodes, depth first; count them."""
    left, covered = budget, set[Node]()
    for target in targets:
        new = list(itertools.takewhile(lambda node: node not in covered, target.lineage()))
        covered.update(new)
        for node in reversed(new):
            planned = lengths.get(node, 0)
            if taken := min(node.uncomputed - planned, left):
                lengths[node] = planned + taken
                left -= taken
            if not left:
                return budget
    return budget - left
