"""The gated delta net on the tree, packed: one call of the delta rule for each level of a chunk."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from scorer_service.engine.hooks.context import Context
from scorer_service.engine.hooks.delta_rule import DeltaRule, Packing
from scorer_service.engine.tree.chunk import Segment
from scorer_service.engine.tree.memory import Carry, owned_parts
from scorer_service.engine.tree.prefix_tree import Node

UNIT_LENGTH_EPS = 1e-6
PARTS = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "conv1d", "A_log", "dt_bias")


def is_delta_net(module: Any) -> bool:
    return all(hasattr(module, name) for name in PARTS) and module.activation == "silu"


class Levels:
    """A chunk's segments, ordered so that each level continues the one before it."""

    def __init__(self, context: Context, history: int) -> None:
        """`history` is the number of earlier tokens that the convolution reads."""
        chunk, send = context.chunk, context.send
        befores = {segment: chunk.before(segment) for segment in chunk.segments.values()}
        self.origins = list(
            dict.fromkeys(b for b in befores.values() if not isinstance(b, Segment))
        )
        levels: list[list[Segment]] = []
        places: dict[Segment | Node | None, tuple[int, int]] = {}  # Its level, and its place there.
        # Its last inputs, as rows of the origins' tails and the chunk's inputs, joined.
        tails: dict[Segment | Node | None, Any] = {}
        for place, origin in enumerate(self.origins):
            places[origin], tails[origin] = (-1, place), np.arange(history) + place * history
        windows = {}
        for segment, before in befores.items():
            level = places[before][0] + 1
            levels += [[]] * (level == len(levels))
            places[segment] = level, len(levels[level])
            levels[level].append(segment)
            own = np.arange(segment.start, segment.stop) + len(self.origins) * history
            windows[segment] = np.concatenate([tails[before], own])
            tails[segment] = windows[segment][-history:]

        ordered = [segment for level in levels for segment in level]
        order = np.concatenate([np.arange(s.start, s.stop) for s in ordered])
        self.order, self.restore = send(order), send(order.argsort())
        self.windows = send(np.concatenate([windows[segment] for segment in ordered]))
        skipped = np.repeat(np.arange(len(ordered)) * history, [s.length for s in ordered])
        self.whole_windows = send(np.arange(len(order)) + skipped)
        self.parents = [send([places[befores[s]][1] for s in level]) for level in levels]
        self.packings = [Packing.of([s.length for s in level], context.device) for level in levels]
        self.kept = [segment for segment in ordered if segment.keep]
        self.kept_places = [send([places[s][1] for s in level if s.keep]) for level in levels]
        self.kept_tails = send(np.array([tails[segment] for segment in self.kept]))


class PackedDeltaNet(nn.Module):
    """A carry is one row: the convolution's last inputs, then the delta rule's matrices."""

    def __init__(self, mixer: Any, rule: DeltaRule, levels: Callable[[int], Levels]) -> None:
        super().__init__()
        self.mixer, self._rule, self._levels = mixer, rule, levels
        self._filter = mixer.conv1d.weight[:, 0].T.float().contiguous()  # [width, channels]
        self._decay_rate = -mixer.A_log.float().exp()
        self._shape = mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim
        self._tail_size = self._filter[1:].numel()
        self._initial = self._filter.new_zeros(1, self._tail_size + int(np.prod(self._shape)))

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        mixer, x, levels = self.mixer, hidden_states[0], self._levels(len(self._filter) - 1)
        carries = torch.cat(
            [
                n.memory.carries[mixer.layer_idx].value if n else self._initial
                for n in levels.origins
            ]
        )
        tails, matrices = carries.tensor_split([self._tail_size], 1)
        inputs = torch.cat([tails.reshape(-1, self._filter.shape[1]), mixer.in_proj_qkv(x)])
        convolved = self._convolve(inputs.index_select(0, levels.windows))
        convolved = silu(convolved.index_select(0, levels.whole_windows), inplace=True)
        beta = mixer.in_proj_b(x).float().sigmoid()[levels.order]
        g = (self._decay_rate * softplus(mixer.in_proj_a(x).float() + mixer.dt_bias))[levels.order]

        lengths = [sum(packing.lengths) for packing in levels.packings]
        by_level = (part.split(lengths) for part in (*self._split_heads(convolved), g, beta))
        matrices, outputs, kept = matrices.unflatten(1, self._shape), [], []
        for level, (query, key, value, g, beta) in enumerate(zip(*by_level, strict=True)):
            matrices = matrices.index_select(0, levels.parents[level])
            output, matrices = self._rule(
                query, key, value, g, beta, matrices, levels.packings[level]
            )
            outputs.append(output)
            if len(places := levels.kept_places[level]):
                kept.append(matrices.index_select(0, places).flatten(1))
        if kept:
            rows = torch.cat([inputs[levels.kept_tails].flatten(1), torch.cat(kept)], 1)
            for segment, row in zip(levels.kept, owned_parts(rows, [1] * len(rows)), strict=True):
                segment.carries[mixer.layer_idx] = Carry(row, row.nbytes)

        output = torch.cat(outputs).index_select(0, levels.restore).view(-1, mixer.head_v_dim)
        gated = mixer.norm(output, mixer.in_proj_z(x).view_as(output))
        projected: Tensor = mixer.out_proj(gated.view(1, len(x), -1).to(x.dtype))
        return projected

    def _convolve(self, windows: Tensor) -> Tensor:
        """A causal depthwise convolution as shifted products, which needs no transposing."""
        rows = len(windows) - len(self._filter) + 1
        total: Tensor = windows[:rows] * self._filter[0]
        for shift in range(1, len(self._filter)):
            total.addcmul_(windows[shift : shift + rows], self._filter[shift])
        return total

    def _split_heads(self, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (heads, key_size, _), key_heads = self._shape, self.mixer.num_k_heads
        both, value = mixed.tensor_split([2 * key_heads * key_size], 1)
        both = both.unflatten(1, (-1, key_size))
        length = torch.linalg.vector_norm(both, dim=-1, keepdim=True)
        both *= length.square_().add_(UNIT_LENGTH_EPS).rsqrt_()
        if heads != key_heads:
            both = both.repeat_interleave(heads // key_heads, 1)
        query, key = both.chunk(2, 1)
        return query.mul_(key_size**-0.5), key, torch.unflatten(value, 1, (heads, -1))
