"""The functions that transformers calls in place of its own attention and masks."""

import functools
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from scorer_service.engine.hooks.context import Context
from scorer_service.engine.hooks.masked_attention import MaskedAttention
from scorer_service.engine.hooks.packed_attention import PackedAttention

IMPLEMENTATION = "prefix_tree"


class Unsupported(Exception):
    """The model does something that the tree cannot. The message completes "because"."""


class Window(NamedTuple):
    """Travels to a layer as its mask. Not every model tells attention its window otherwise."""

    tokens: int


class TreeAttention:
    """For one chunk."""

    def __init__(self, context: Context, packed: bool) -> None:
        self._context = context
        self._longest = max(context.chunk.positions) + 1
        self._packed = PackedAttention.plan(context) if packed else None
        self._masked = functools.cache(functools.partial(MaskedAttention, context))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int | None, options: dict[str, Any]
    ) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
        cap, sinks = options.get("softcap"), options.get("s_aux")
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        inputs = (
            query[0].to(self._context.dtype),
            self._context.table(key),
            self._context.table(value),
        )
        window = window if window and window < self._longest else None
        if self._packed and self._packed.takes(*inputs[1:]) and not (window or cap):
            return self._packed(*inputs, scale, sinks)[None]
        return self._masked(window)(*inputs, scale, cap, sinks)[None]


def install(model: Any) -> None:
    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _mask)
    model.set_attn_implementation(IMPLEMENTATION)
    if model.config.get_text_config()._attn_implementation != IMPLEMENTATION:
        raise Unsupported("it does not use transformers' attention interface")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    tree_attention: TreeAttention | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree_attention is None:
        raise Unsupported("its layers do not pass keywords on to attention")
    if not isinstance(attention_mask, Window | None) or not getattr(module, "is_causal", True):
        raise Unsupported("its attention is not plainly causal")
    window = attention_mask.tokens if attention_mask else None
    return tree_attention(query, key, value, window, options), None


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: object) -> Window | None:
    if use_vmap:  # It is set where a model adds a rule of its own.
        raise Unsupported("its attention is not plainly causal")
    return Window(local_size) if local_size else None
