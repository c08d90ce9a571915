"""The keys and values that a chunk attends to: those in memory, then its own."""

import itertools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from scorer_service.engine.tree.chunk import Chunk
from scorer_service.engine.tree.memory import owned_parts
from scorer_service.engine.tree.prefix_tree import Node

Indices = NDArray[np.int64]


class Context:
    def __init__(self, chunk: Chunk, device: torch.device, dtype: torch.dtype) -> None:
        self.chunk, self.device, self.dtype = chunk, device, dtype
        nodes: dict[Node, None] = {}

        def is_new(node: Node) -> bool:
            return node not in nodes

        for node in chunk.segments:
            nodes |= dict.fromkeys(itertools.takewhile(is_new, node.lineage()))
        self._past = [piece for node in nodes for piece in node.memory.pieces]
        remembered, start = sum(map(len, self._past)), 0
        # For each node, the rows of a layer's table that hold its tokens.
        self.rows: dict[Node, Indices] = {}
        for node in nodes:
            rows = np.arange(start, start := start + node.computed)
            if segment := chunk.segments.get(node):
                rows = np.concatenate([rows, np.arange(segment.start, segment.stop) + remembered])
            self.rows[node] = rows
        self._fresh: list[Tensor] = []
        self._width = 0
        self._columns: dict[int, tuple[Tensor, slice, Tensor]] = {}

    def table(self, states: Tensor) -> Tensor:
        """A layer's keys or values, from [1, heads, tokens, size] to [context, heads, size]."""
        if id(states) not in self._columns:  # Some layers are given an earlier layer's.
            fresh = states[0].transpose(0, 1).to(self.dtype).flatten(1)
            columns = slice(self._width, self._width + fresh.shape[1])
            self._columns[id(states)] = states, columns, fresh
            self._fresh.append(fresh)
            self._width = columns.stop
        _, columns, fresh = self._columns[id(states)]
        joined = torch.cat([*(piece[:, columns] for piece in self._past), fresh])
        return torch.unflatten(joined, 1, (states.shape[1], -1))

    def kept_pieces(self) -> list[Tensor]:
        if not (kept := self.chunk.kept):
            return []
        none = torch.empty(len(self.chunk.token_ids), 0, dtype=self.dtype, device=self.device)
        rows = self.send(np.concatenate([np.arange(s.start, s.stop) for s in kept]))
        joined = torch.cat([none, *self._fresh], 1).index_select(0, rows)
        return owned_parts(joined, [s.length for s in kept]) if len(kept) > 1 else [joined]

    def send(self, values: object, dtype: torch.dtype = torch.long) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(self.device)
