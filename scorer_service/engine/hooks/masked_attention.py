"""Tree attention from dense products and masks. It takes any device, window, cap and sink.

A token sees its ancestors. Neighbouring rows share most of theirs, so they form a block, which
attends to the union of its rows' ancestors. All layers reuse the blocks.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scorer_service.engine.hooks.context import Context
from scorer_service.engine.tree.prefix_tree import Node


class BlockCosts(NamedTuple):
    most_rows: int  # Bounds the scores that are held at once, and lets early rows skip later keys.
    gather_rows: int  # Gathering a key costs about as much as this many rows reading it.
    call_pairs: int  # One more block costs about as much as this many (row, key) pairs.


CPU_COSTS = BlockCosts(most_rows=128, gather_rows=32, call_pairs=2048)
GPU_COSTS = BlockCosts(most_rows=1024, gather_rows=64, call_pairs=2**22)
# Whole vectors make a softmax quicker, and fewer shapes make fewer kernels to generate.
KEY_MULTIPLE, MASK_MULTIPLE = 32, 64


@dataclass
class _Group:
    start: int
    owners: list[Node] = field(default_factory=list)  # Of each row.
    seen: dict[Node, int] = field(default_factory=dict)  # Parents first: how many of its tokens.
    keys: int = 0


class _Block:
    def __init__(self, group: _Group, context: Context, window: int | None) -> None:
        self.rows = slice(group.start, group.start + len(group.owners))
        places = {node: place for place, node in enumerate(group.seen)}
        descends = np.eye(len(places), dtype=bool)  # [node, its ancestor]
        for node, place in places.items():
            if node.parent in places:
                descends[place] |= descends[places[node.parent]]
        keys = np.concatenate([context.rows[node][:n] for node, n in group.seen.items()])
        key_places = np.repeat(range(len(places)), list(group.seen.values()))
        key_positions = np.concatenate([np.arange(n) + x.position for x, n in group.seen.items()])
        positions = np.array(context.chunk.positions[self.rows])[:, None]
        visible = descends[[places[node] for node in group.owners]][:, key_places]
        visible &= key_positions <= positions
        if window:
            visible &= key_positions > positions - window
        # The keys that all rows see come first, and need no mask.
        common = visible.all(0)
        partly = visible.any(0) & ~common
        spare = -(common.sum() + partly.sum()) % KEY_MULTIPLE
        self.keys = context.send(np.concatenate([keys[common], keys[partly], keys[[0] * spare]]))
        masked = partly.sum() + spare
        self.unmasked = max(int(common.sum() - -masked % MASK_MULTIPLE), 0)
        padding = (0, 0), (common.sum() - self.unmasked, spare)
        visible = np.pad(visible[:, partly], padding, constant_values=(True, False))
        self.mask = context.send(np.where(visible, 0, -np.inf), context.dtype).contiguous()
        self._by_head: dict[int, Tensor] = {}

    def gather(self, table: Tensor) -> Tensor:
        """From [context, heads, size] to [heads, keys, size]."""
        _, heads, size = table.shape
        if heads not in self._by_head:
            offsets = torch.arange(heads, device=table.device)[:, None]
            self._by_head[heads] = (self.keys * heads + offsets).flatten()
        return table.view(-1, size).index_select(0, self._by_head[heads]).view(heads, -1, size)


class MaskedAttention:
    def __init__(self, context: Context, window: int | None) -> None:
        costs = CPU_COSTS if context.device.type == "cpu" else GPU_COSTS
        self._blocks = [_Block(group, context, window) for group in _groups(context, costs)]

    def __call__(
        self,
        query: Tensor,  # [heads, tokens, size]
        keys: Tensor,  # [context, key heads, size]
        values: Tensor,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,  # [heads]
    ) -> Tensor:
        heads, tokens, size = query.shape
        mixed = values.new_empty(tokens, heads, values.shape[2])
        for block in self._blocks:
            # The heads that share a key head stand as more rows of one product.
            folded = query[:, block.rows].reshape(keys.shape[1], -1, size)
            scores = folded.new_empty(*folded.shape[:2], len(block.keys))
            scores.baddbmm_(folded, block.gather(keys).mT, beta=0, alpha=scale / (cap or 1))
            by_head = scores.view(heads, -1, scores.shape[2])
            if cap:
                scores.tanh_().mul_(cap)
            by_head[:, :, block.unmasked :].add_(block.mask)
            if sinks is not None:  # A sink is one more key, whose value is zero.
                totals = by_head.float().logsumexp(-1, keepdim=True)
            output = torch.bmm(torch.softmax(scores, -1, out=scores), block.gather(values))
            output = output.view(heads, -1, output.shape[2])
            if sinks is not None:
                output = output * (totals - sinks[:, None, None]).sigmoid()
            mixed[block.rows] = output.transpose(0, 1)
        return mixed


def _groups(context: Context, costs: BlockCosts) -> list[_Group]:
    def cost(rows: int, keys: int) -> int:
        return (rows + costs.gather_rows) * keys + costs.call_pairs

    groups = [_Group(0)]
    for node, segment in context.chunk.segments.items():
        step = -(segment.length // (segment.length // -costs.most_rows))  # Equal parts.
        for start in range(0, segment.length, step):
            group, stop = groups[-1], min(start + step, segment.length)
            rows, new_rows = len(group.owners), stop - start
            added, keys = _additions(group, node, node.computed + stop, context)
            apart = cost(rows, group.keys) + cost(new_rows, segment.position + stop)
            too_many = rows + new_rows > costs.most_rows
            if rows and (too_many or cost(rows + new_rows, group.keys + keys) > apart):
                groups.append(group := _Group(segment.start + start))
                added, keys = _additions(group, node, node.computed + stop, context)
            group.owners += [node] * new_rows
            group.seen |= added
            group.keys += keys
    return groups


def _additions(
    group: _Group, node: Node, tokens: int, context: Context
) -> tuple[dict[Node, int], int]:
    """What the group would see more of with a node's first tokens, and how many keys that makes."""
    added, keys = {}, 0
    for ancestor in node.lineage():
        added[ancestor] = tokens if ancestor is node else len(context.rows[ancestor])
        keys += added[ancestor] - group.seen.get(ancestor, 0)
        if ancestor in group.seen:
            break
    return dict(reversed(added.items())), keys
