"""The fine-tuned copies of one encoder that are in memory."""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import safetensors.torch
from torch import Tensor, nn

from scorer_service.engine.contract import TunedWeights
from scorer_service.engine.encoder_tuning import tunable
from scorer_service.models.speed_up import project_linears


def without_weights(model: Any) -> Any:
    """Its plain layers, as a pattern for copies."""
    return _filled(model, {name: weight.to("meta") for name, weight in model.named_parameters()})


class TunedEncoders:
    """Past `most_bytes`, the one that was used longest ago goes, and is read again when needed."""

    def __init__(self, served: Any, pattern: Any, most_bytes: int) -> None:
        self._served, self._pattern = served, pattern
        self._loaded = OrderedDict[str, Any]()
        each = sum(weight.numel() for weight in tunable(pattern).values()) * served.dtype.itemsize
        self._most = max(most_bytes // each, 1)

    def model_for(self, tuned: TunedWeights | None) -> Any:
        """Only the device's thread calls it."""
        if not tuned:
            return self._served
        if tuned.digest not in self._loaded:
            if len(self._loaded) == self._most:
                self._loaded.popitem(last=False)
            self._loaded[tuned.digest] = self._build(tuned)
        self._loaded.move_to_end(tuned.digest)
        return self._loaded[tuned.digest]

    def _build(self, tuned: TunedWeights) -> Any:
        served, stored = self._served, safetensors.torch.load(tuned.read())
        own = {name: weight.to(served.device, served.dtype) for name, weight in stored.items()}
        model = _filled(self._pattern, dict(served.named_parameters()) | own)
        project_linears(model)
        return model


def _filled(pattern: Any, weights: Mapping[str, Tensor]) -> Any:
    """A copy that holds these very tensors, and shares the configuration."""
    given = {id(w): nn.Parameter(weights[name], False) for name, w in pattern.named_parameters()}
    return copy.deepcopy(pattern, given | {id(pattern.config): pattern.config})
