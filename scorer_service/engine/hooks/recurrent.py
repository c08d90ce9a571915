"""Any recurrent mixer on the tree: each segment runs on a copy of its parent's cache."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from scorer_service.engine.hooks.attention import Unsupported
from scorer_service.engine.tree.chunk import Chunk, Segment
from scorer_service.engine.tree.memory import Carry

CACHE_KEYWORDS = ("cache", "cache_params", "past_key_values")


def is_recurrent(module: nn.Module) -> bool:
    """Every such mixer in transformers begins with a short convolution."""
    return hasattr(module, "layer_idx") and any(isinstance(m, nn.Conv1d) for m in module.modules())


class Branching(nn.Module):
    def __init__(self, mixer: Any, config: Any, current_chunk: Callable[[], Chunk]) -> None:
        super().__init__()
        self.mixer = mixer
        self._current_chunk = current_chunk
        self._cache: Any = DynamicCache(config=config)
        self._empty = self._cache.layers[mixer.layer_idx]
        accepted = inspect.signature(mixer.forward).parameters
        self._keyword = next((name for name in CACHE_KEYWORDS if name in accepted), "")
        if not self._keyword:
            raise Unsupported("its recurrent layers take no cache")

    def forward(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        chunk, layer = self._current_chunk(), self.mixer.layer_idx
        outputs, ended = [], dict[Segment, Any]()
        for segment in chunk.segments.values():
            if isinstance(before := chunk.before(segment), Segment):
                cached = ended[before]
            else:
                cached = before.memory.carries[layer].value if before else self._empty
            cached = self._cache.layers[layer] = copy.deepcopy(cached)  # It is updated in place.
            span = hidden_states[:, segment.start : segment.stop]
            outputs.append(self.mixer(span, **{self._keyword: self._cache}))
            if segment.node.children:
                ended[segment] = cached
            if segment.keep:
                segment.carries[layer] = Carry(cached, _nbytes(vars(cached)))
        self._cache.layers[layer] = self._empty
        return torch.cat(outputs, 1)


def _nbytes(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_nbytes, value.values()))
    return value.nbytes if isinstance(value, Tensor) else 0
