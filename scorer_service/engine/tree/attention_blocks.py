"""Which keys each row of a chunk may see, as a few dense blocks that all layers reuse.

A token sees its ancestors. Neighbouring rows share most of theirs, so they are grouped, and each
group attends to the union of its ancestors. A row sees the beginning of each of them.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scorer_service.engine.tree.chunk import Chunk, Segment
from scorer_service.engine.tree.prefix_tree import Node


class BlockCosts(NamedTuple):
    max_rows: int  # Bounds a mask at max_rows x context.
    step_rows: int  # A long segment is cut into steps, so early rows skip later keys.
    gather_rows: int  # Gathering a key costs about as much as this many rows reading it.
    call_pairs: int  # One more call costs about as much as this many (row, key) pairs.


COSTS = {
    "cpu": BlockCosts(max_rows=256, step_rows=64, gather_rows=48, call_pairs=2048),
    "cuda": BlockCosts(max_rows=2048, step_rows=512, gather_rows=64, call_pairs=2**20),
    # This kernel skips the keys that its rows cannot see, so large blocks cost nothing.
    "x86": BlockCosts(max_rows=512, step_rows=512, gather_rows=64, call_pairs=2**20),
}


@dataclass
class Block:
    rows: slice
    sources: list[Tensor]  # Each [attention layers, 2, key/value heads, tokens, head size].
    # With the sources joined, a row sees the keys from starts[node] to stops[row, node].
    starts: Tensor
    stops: Tensor

    @functools.cached_property
    def mask(self) -> Tensor:
        """[rows, keys], added to the scores."""
        keys = sum(source.shape[3] for source in self.sources)
        columns = torch.arange(keys, dtype=torch.int32, device=self.starts.device)
        owners = torch.bucketize(columns, self.starts, right=True) - 1
        hidden = columns >= self.stops[:, owners]
        return self.sources[0].new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)


class Rows(NamedTuple):
    """Rows start:stop, counted from the segment's first."""

    segment: Segment
    start: int
    stop: int


@dataclass
class _Group:
    members: list[Rows] = field(default_factory=list)
    # Parents first, each with how many of its tokens in this chunk a member sees.
    nodes: dict[Node, int] = field(default_factory=dict)
    rows: int = 0
    keys: int = 0


def all_rows(chunk: Chunk, costs: BlockCosts) -> list[Rows]:
    step = costs.step_rows
    return [
        Rows(segment, start, min(start + step, segment.length))
        for segment in chunk.segments.values()
        for start in range(0, segment.length, step)
    ]


def read_rows(chunk: Chunk) -> list[Rows]:
    return [Rows(segment, segment.length - 1, segment.length) for segment in chunk.reading]


def plan_blocks(
    chunk: Chunk, queries: Iterable[Rows], keys_values: Tensor, costs: BlockCosts
) -> list[Block]:
    """Blocks for the queries, packed in order. `keys_values` is the chunk's own buffer."""

    def cost(rows: int, keys: int) -> int:
        return (rows + costs.gather_rows) * keys + costs.call_pairs

    groups = [_Group()]
    for rows in queries:
        group, node, count = groups[-1], rows.segment.node, rows.stop - rows.start
        added, keys = _additions(group, rows, chunk)
        apart = cost(group.rows, group.keys) + cost(
            count, node.position + node.computed + rows.stop
        )
        together = cost(group.rows + count, group.keys + keys)
        if group.rows and (group.rows + count > costs.max_rows or together > apart):
            groups.append(group := _Group())
            added, keys = _additions(group, rows, chunk)
        group.members.append(rows)
        group.nodes |= added
        group.rows += count
        group.keys += keys

    blocks, row = [], 0
    for group in groups:
        if group.rows:
            blocks.append(_block(group, slice(row, row + group.rows), chunk, keys_values))
            row += group.rows
    return blocks


def _additions(group: _Group, rows: Rows, chunk: Chunk) -> tuple[dict[Node, int], int]:
    """What the group would see more of with these rows, and how many keys that makes."""
    added, keys = {}, 0
    for node in rows.segment.node.lineage():
        segment = chunk.segments.get(node)
        added[node] = rows.stop if segment is rows.segment else segment.length if segment else 0
        keys += added[node] - group.nodes.get(node, -node.computed)
        if node in group.nodes:
            break
    return dict(reversed(added.items())), keys


def _block(group: _Group, rows: slice, chunk: Chunk, keys_values: Tensor) -> Block:
    places = {node: place for place, node in enumerate(group.nodes)}
    lengths = np.array([node.computed + fresh for node, fresh in group.nodes.items()])
    sees, sources = np.diag(lengths), []  # [node, node]: how many of its keys
    for node, fresh in group.nodes.items():
        if node.parent in places:
            sees[places[node]] += sees[places[node.parent]]
        sources += node.memory.pieces
        if fresh:
            sources.append(keys_values.narrow(3, chunk.segments[node].start, fresh))
    own = [places[r.segment.node] for r in group.members for _ in range(r.start, r.stop)]
    seen = sees[own]
    seen[range(len(own)), own] = [
        r.segment.node.computed + at + 1 for r in group.members for at in range(r.start, r.stop)
    ]
    starts, seen = (lengths.cumsum() - lengths)[lengths > 0], seen[:, lengths > 0]
    ends = (
        torch.tensor(x, dtype=torch.int32, device=keys_values.device)
        for x in (starts, starts + seen)
    )
    return Block(rows, sources, *(end.contiguous() for end in ends))
