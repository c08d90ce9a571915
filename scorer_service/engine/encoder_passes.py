"""Two ways to run rows of different lengths through an encoder: padded, or end to end."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from scorer_service.engine.contract import TokenIds

# From a model and rows, longest first, to their last hidden states end to end: [tokens, hidden].
EncoderPass = Callable[[Any, Sequence[TokenIds]], Tensor]

PACKED_ATTENTION = "scorer_packed_encoder"
# Rows are sorted by length, so small passes hold little padding.
PADDED_TOKENS = {"cpu": 384, "cuda": 24_576}


def padded_pass(model: Any, rows: Sequence[TokenIds]) -> Tensor:
    """Any encoder can run so."""
    hidden = []
    while rows:
        longest = len(rows[0])
        count = max(PADDED_TOKENS[model.device.type] // longest, 1)
        padded = np.array([row + (-1,) * (longest - len(row)) for row in rows[:count]])
        ids, rows = torch.from_numpy(padded).to(model.device), rows[count:]
        hidden.append(model(input_ids=ids.clamp(0), attention_mask=ids >= 0)[0][ids >= 0])
    return torch.cat(hidden)


def packed_pass(model: Any, rows: Sequence[TokenIds]) -> Tensor:
    """All rows as one sequence, for a model that `use_packed_attention` has prepared."""
    lengths = list(map(len, rows))
    first = getattr(model.embeddings, "padding_idx", -1) + 1  # RoBERTa counts from there.
    ids = torch.from_numpy(np.fromiter(itertools.chain(*rows), np.int64))[None]
    positions = torch.from_numpy(np.concatenate([np.arange(n) for n in lengths]) + first)[None]
    groups = [(len(list(same)), length) for length, same in itertools.groupby(lengths)]
    hidden: Tensor = model(
        input_ids=ids, position_ids=positions, token_type_ids=torch.zeros_like(ids), groups=groups
    )[0]
    return hidden[0]


def use_packed_attention(model: Any) -> None:
    AttentionInterface.register(PACKED_ATTENTION, _attend)
    model.config._attn_implementation = PACKED_ATTENTION


def _attend(
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    scaling: float,
    groups: list[tuple[int, int]],
    **_: object,
) -> tuple[Tensor, None]:
    """Inputs are [1, heads, tokens, size]. A group is a count of rows, and the length of each."""
    sizes, mixed = [count * length for count, length in groups], []
    # On rows this short, torch's kernel is faster in fp32 than in bf16.
    parts = (x[0].transpose(0, 1).float().split(sizes) for x in (query, key, value))
    for group, *inputs in zip(groups, *parts, strict=True):
        q, k, v = (x.unflatten(0, group).transpose(1, 2) for x in inputs)
        rows = scaled_dot_product_attention(q, k, v, scale=scaling)
        mixed.append(rows.transpose(1, 2).flatten(0, 1))
    return torch.cat(mixed)[None].to(query.dtype), None
