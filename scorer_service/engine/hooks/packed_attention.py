"""Tree attention from two calls of torch's packed kernel, however wide the tree is.

In the first call each segment attends causally to its own node. In the second, each node with
descendants is attended to by all their rows. A row's results merge by their log-sum-exp.
"""

import inspect
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from scorer_service.engine.hooks.context import Context, Indices
from scorer_service.engine.tree.prefix_tree import Node

# A row is copied for each of its ancestors, so a deeper tree is left to the masks.
MOST_ANCESTORS = 12
LARGEST_HEAD = 256
CAUSAL, UNMASKED = (-1, 0), (-1, -1)  # The causal mask ends at the last row and the last key.
# Older versions of torch take fewer key heads than query heads without being told.
GROUPED: Any = {"enable_gqa": True} if "enable_gqa" in str(inspect.signature(varlen_attn)) else {}


class _Call:
    def __init__(self, rows: Sequence[Indices], nodes: Sequence[Node], context: Context) -> None:
        keys = [context.rows[node] for node in nodes]
        self._rows, self._keys = (context.send(np.concatenate(x)) for x in (rows, keys))
        lengths = [list(map(len, x)) for x in (rows, keys)]
        bounds = [context.send(np.cumsum([0, *x]), torch.int32) for x in lengths]
        self._packing: Any = bounds[0], bounds[1], max(lengths[0]), max(lengths[1])

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: tuple[int, int]
    ) -> tuple[Tensor, Tensor]:
        """The outputs as [rows, heads, size], and their log-sum-exp as [rows, heads]."""
        inputs: Any = query[self._rows], keys[self._keys], values[self._keys]
        options = {"scale": scale, "window_size": window, **GROUPED}
        output, totals = varlen_attn(
            *inputs, *self._packing, return_aux=AuxRequest(lse=True), **options
        )
        return output, totals.T


class PackedAttention:
    def __init__(self, context: Context, ancestors: dict[Node, list[Node]]) -> None:
        segments = context.chunk.segments
        own = {node: np.arange(s.start, s.stop) for node, s in segments.items()}
        self._own = _Call(list(own.values()), list(own), context)
        below = defaultdict(list)
        for node, found in ancestors.items():
            for ancestor in found:
                below[ancestor].append(own[node])
        rows = [np.concatenate(parts) for parts in below.values()]
        self._ancestors = _Call(rows, list(below), context) if below else None

        # [tokens, results]: where each row's results lie, with both calls' outputs joined.
        tokens = len(context.chunk.token_ids)
        places = np.full((tokens, 1 + max(map(len, ancestors.values()))), -1)
        counts, start = np.zeros(tokens, int), 0
        for part in [np.arange(tokens), *rows]:
            places[part, counts[part]] = np.arange(start, start := start + len(part))
            counts[part] += 1
        self._places = context.send(np.where(places < 0, places[:, :1], places))
        self._unused = context.send(places[:, :, None] < 0, torch.bool)

    @classmethod
    def plan(cls, context: Context) -> "PackedAttention | None":
        ancestors = {}
        for node in context.chunk.segments:
            lineage = (above for above in node.lineage() if above.tokens)
            ancestors[node] = list(itertools.islice(lineage, 1, MOST_ANCESTORS + 2))
            if len(ancestors[node]) > MOST_ANCESTORS:
                return None
        return cls(context, ancestors)

    @staticmethod
    def takes(keys: Tensor, values: Tensor) -> bool:
        size = keys.shape[2]
        return size == values.shape[2] and size % 8 == 0 and size <= LARGEST_HEAD

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """Takes what MaskedAttention takes."""
        inputs = query.transpose(0, 1), keys, values, scale
        results = [self._own(*inputs, CAUSAL)]
        if self._ancestors:
            results.append(self._ancestors(*inputs, UNMASKED))
        outputs, totals = (torch.cat(both)[self._places] for both in zip(*results, strict=True))
        totals.masked_fill_(self._unused, -torch.inf)  # [tokens, results, heads]
        if sinks is not None:
            totals = torch.cat([totals, sinks.float().expand(len(totals), 1, -1)], 1)
        shares = totals.softmax(1)[:, : outputs.shape[1], :, None]
        return (outputs * shares).sum(1).to(values.dtype)
