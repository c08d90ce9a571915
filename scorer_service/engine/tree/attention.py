"""Softmax attention in which each token sees its ancestors in the tree."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from scorer_service.engine.tree.attention_blocks import Block
from scorer_service.engine.tree.layers import Norm, Projection
from scorer_service.engine.tree.x86.kernels import KEY_MULTIPLE, kernels_for


class Attention:
    def __init__(
        self, source: Any, slot: int, rotary_size: int, norm_offset: float, device: torch.device
    ) -> None:
        """`source` is a transformers attention module; `slot` is its place among its kind."""
        self._slot = slot
        self._rotary_size = rotary_size
        self._scale: float = source.scaling
        self.head_size: int = source.head_dim
        self.key_heads: int = source.k_proj.out_features // self.head_size
        self._heads: int = source.o_proj.in_features // self.head_size
        self._gated: bool = source.q_proj.out_features == 2 * source.o_proj.in_features
        takes_size = self.head_size % KEY_MULTIPLE == 0
        self.kernels = kernels_for(device, source.q_proj.weight.dtype) if takes_size else None

        # transformers rotates feature i with i + half. Side by side, the pairs rotate in one
        # complex product; queries and keys are permuted alike, so their dot products are unchanged.
        pairs = torch.arange(rotary_size).view(2, -1).T.flatten()
        order = torch.cat([pairs, torch.arange(rotary_size, self.head_size)])

        def fused(name: str) -> Tensor:
            query, key, value = (
                getattr(layer, name).unflatten(0, (-1, self.head_size))
                for layer in (source.q_proj, source.k_proj, source.v_proj)
            )
            query, gate = (query[0::2], query[1::2]) if self._gated else (query, query[:0])
            return torch.cat([query[:, order], key[:, order], value, gate]).flatten(0, 1)

        bias = None if source.q_proj.bias is None else fused("bias")
        self._input = Projection(fused("weight"), bias, device)
        self._output = Projection(source.o_proj.weight, source.o_proj.bias, device)
        self._norms = [
            Norm(norm.weight.float()[order] + norm_offset, source.config.rms_norm_eps, device)
            for norm in ([source.q_norm, source.k_norm] if hasattr(source, "q_norm") else [])
        ]

    def __call__(
        self,
        x: Tensor,  # [tokens, hidden]
        rotation: Tensor,  # [tokens, 1, rotary size / 2], complex
        keys_values: Tensor,  # The chunk's buffer; this layer's slot is written here.
        blocks: list[Block],
        rows: Tensor | None,  # The rows whose output is wanted; None for all.
    ) -> Tensor:
        heads, key_heads = self._heads, self.key_heads
        projected = self._input(x).unflatten(1, (-1, self.head_size))  # [tokens, heads, size]
        rotated = projected[:, : heads + key_heads].float()
        if self._norms:
            parts = zip(self._norms, rotated.split([heads, key_heads], 1), strict=True)
            rotated = torch.cat([norm(part) for norm, part in parts], 1)
        torch.view_as_complex(rotated[..., : self._rotary_size].unflatten(2, (-1, 2))).mul_(
            rotation
        )
        value, gate = projected[:, heads + key_heads :].tensor_split([key_heads], 1)
        keys_values[self._slot, 0] = rotated[:, heads:].transpose(0, 1)
        keys_values[self._slot, 1] = value.transpose(0, 1)

        query = rotated[:, :heads].to(torch.float32 if self.kernels else keys_values.dtype)
        if rows is not None:
            query, gate = query[rows], gate[rows]
        outputs = [self._attend(query[block.rows], block) for block in blocks]
        mixed = outputs[0] if len(outputs) == 1 else torch.cat(outputs or [query])
        if self._gated:
            mixed *= gate.sigmoid()
        return self._output(mixed.flatten(1))

    def _attend(self, query: Tensor, block: Block) -> Tensor:
        pieces = [source[self._slot] for source in block.sources]
        if self.kernels:
            return self.kernels.attention(query, pieces, block.starts, block.stops, self._scale)
        gathered = torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0]
        # All three are [key heads, group, tokens, size]. Key heads serve as the batch: unlike
        # enable_gqa, every fused kernel takes this form together with a mask. The keys are copied
        # for each head of a group, since with a stride of 0 a CUDA kernel misreads the mask.
        query = query.unflatten(1, (self.key_heads, -1)).permute(1, 2, 0, 3)
        key, value = gathered.unsqueeze(2).repeat(1, 1, query.shape[1], 1, 1)
        mixed = scaled_dot_product_attention(query, key, value, block.mask, scale=self._scale)
        return mixed.permute(2, 0, 1, 3).flatten(1, 2)
