"""A transformers model that runs a chunk of the tree."""

import contextlib
import functools
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scorer_service.engine.contract import Tap
from scorer_service.engine.hooks import attention
from scorer_service.engine.hooks.context import Context
from scorer_service.engine.hooks.delta_net import Levels, PackedDeltaNet, is_delta_net
from scorer_service.engine.hooks.dense import GatedMlp, RmsNorm, replace_modules
from scorer_service.engine.hooks.kernels import Kernels
from scorer_service.engine.hooks.recurrent import Branching, is_recurrent
from scorer_service.engine.job import Lookup
from scorer_service.engine.outputs import decoder_layers, give_logits_in_float32, tapping, to_host
from scorer_service.engine.tree.chunk import Chunk
from scorer_service.engine.tree.runner import ChunkResult

LOGIT_BYTES = 2**28  # The most for one chunk. Each logit is held twice, in fp32.
# A layer holds up to about eight fp32 copies of its widest activation.
BYTES_PER_CHANNEL = 32


class _DeepEnough(Exception):
    """Ends a pass early."""


class HookedModel:
    def __init__(self, model: Any, kernels: Kernels | None = None) -> None:
        """Alters the model, which then runs only through this object."""
        self._model, self._device, self._dtype = model, model.device, model.dtype
        self.kernels = kernels or Kernels.for_model(model)  # They may change between chunks.
        layers = decoder_layers(model)
        self.layers = len(layers)
        config = model.config.get_text_config()
        self.most_lookups = LOGIT_BYTES // (8 * config.vocab_size)
        widths = (getattr(module, "out_features", 0) for module in layers.modules())
        self.activation_bytes = BYTES_PER_CHANNEL * max(4 * config.hidden_size, *widths)
        self._last_mlps = [mlp for mlp in layers[-1].children() if isinstance(mlp, GatedMlp)]
        give_logits_in_float32(model)
        attention.install(model)
        for layer in layers:
            replace_modules(layer, self._branching)
        self._widen_residual_stream(layers)

    def __call__(self, chunk: Chunk) -> ChunkResult:
        context = Context(chunk, self._device, self._dtype)
        rows = {
            lookup: segment.stop - 1
            for segment in chunk.finishing
            if (lookup := segment.node.lookup) and lookup.next_tokens
        }
        spans, sums = _tapped_rows(chunk), []

        def take(layer: int, hidden: Tensor) -> None:
            if layer in spans:
                weights = np.zeros((len(spans[layer]), len(hidden)), np.float32)
                for place, ((_, tap), span) in enumerate(spans[layer].items()):
                    weights[place, span.start : span.stop] = 1 / (tap.stop - tap.start)
                sums.append(context.send(weights, torch.float32) @ hidden.float())
            if layer == chunk.depth:
                checksums.append(hidden.sum(dtype=torch.float32))
                if not rows:
                    raise _DeepEnough

        checksums: list[Tensor] = []
        final = {*rows.values(), *(r for span in spans.get(self.layers, {}).values() for r in span)}
        with tapping(self._model, {*spans, chunk.depth}, take), contextlib.suppress(_DeepEnough):
            logits = self._forward(context, list(rows.values()), sorted(final) or [0])
        to_host(checksums[0])  # A NaN must not reach the cache, where it would fail later requests.
        taps = (tap for layer in sorted(spans) for tap in spans[layer])
        return ChunkResult(
            context.kept_pieces(),
            _log_probs(list(rows), logits, context) if rows else {},
            dict(zip(taps, to_host(torch.cat(sums)).numpy(), strict=True)) if sums else {},
        )

    def _forward(self, context: Context, logit_rows: list[int], final_rows: list[int]) -> Tensor:
        chunk = self._chunk = context.chunk
        self._levels = functools.cache(functools.partial(Levels, context))
        token_ids, positions = context.send([[chunk.token_ids], [chunk.positions]])
        for mlp in self._last_mlps:
            mlp.rows = context.send(final_rows)
        try:
            logits: Tensor = self._model(
                input_ids=token_ids,
                position_ids=positions,
                use_cache=False,
                logits_to_keep=context.send(logit_rows),
                tree_attention=attention.TreeAttention(context, self.kernels.packed_attention),
            ).logits
        finally:
            del self._chunk, self._levels  # They hold the chunk's tensors.
        return logits[0]

    def _branching(self, module: nn.Module) -> nn.Module | None:
        if is_delta_net(module):
            return PackedDeltaNet(
                module, lambda *x: self.kernels.delta_rule(*x), lambda n: self._levels(n)
            )
        if is_recurrent(module):
            return Branching(module, self._model.config, lambda: self._chunk)
        return None

    def _widen_residual_stream(self, layers: nn.ModuleList) -> None:
        """To fp32, unless a matrix is left that would meet it with no Projection to cast it."""
        adapted = {m.mixer.conv1d.weight for m in layers.modules() if isinstance(m, PackedDeltaNet)}
        if all(weight.dim() < 2 or weight in adapted for weight in layers.parameters()):
            self._model.get_input_embeddings().register_forward_hook(lambda _, __, x: x.float())
            for module in self._model.get_decoder().children():
                if isinstance(module, RmsNorm):
                    module.dtype = torch.float32


def _tapped_rows(chunk: Chunk) -> dict[int, dict[tuple[Lookup, Tap], range]]:
    """By layer, the rows of this chunk that each tap covers."""
    spans: dict[int, dict[tuple[Lookup, Tap], range]] = defaultdict(dict)
    for node, segment in chunk.segments.items():
        shift = segment.start - segment.position
        for tap in node.lookup.taps if node.lookup else ():
            rows = range(max(tap.start + shift, segment.start), min(tap.stop + shift, segment.stop))
            if rows and node.lookup:
                spans[tap.layer][node.lookup, tap] = rows
    return spans


def _log_probs(
    lookups: list[Lookup], logits: Tensor, context: Context
) -> dict[Lookup, dict[int, float]]:
    wanted = [(row, token) for row, lookup in enumerate(lookups) for token in lookup.next_tokens]
    rows, tokens = context.send(wanted).unbind(1)
    values = iter(to_host(logits.float().log_softmax(-1)[rows, tokens]).tolist())
    return {lookup: {token: next(values) for token in lookup.next_tokens} for lookup in lookups}
