"""Gives an encoder the fastest pass and precision that keep its vectors. Each is tried first."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from scorer_service.engine.contract import TokenIds
from scorer_service.engine.device import has_bfloat16
from scorer_service.engine.encoder_passes import (
    EncoderPass,
    packed_pass,
    padded_pass,
    use_packed_attention,
)
from scorer_service.models.speed_up import project_linears

logger = logging.getLogger(__name__)

# Stored fits need 0.999 on any text, so the few that are tried must do better.
LEAST_COSINE = 0.9995


@torch.no_grad()
def speed_up_encoder(
    model: Any, samples: Sequence[TokenIds], first_only: bool, may_round: bool
) -> tuple[Any, EncoderPass]:
    """`model` is in fp32. One sample is as long as a row can be, so that local attention shows."""
    rows = sorted(samples, key=len, reverse=True)
    lengths, plain = list(map(len, rows)), padded_pass(model, rows)
    run: EncoderPass = packed_pass if _packs(model, rows, plain) else padded_pass

    def vectors(hidden: Tensor) -> Tensor:
        parts = hidden.float().split(lengths)
        return torch.stack([part[0] if first_only else part.mean(0) for part in parts])

    if may_round and has_bfloat16(model.device):
        rounded = _in_bfloat16(model)
        project_linears(rounded)
        cosine = float(cosine_similarity(vectors(run(rounded, rows)), vectors(plain)).min())
        if cosine >= LEAST_COSINE:
            return rounded, run
        logger.warning("the encoder stays in float32: bfloat16 gives a cosine of only %.4f", cosine)
    project_linears(model)
    return model, run


def _packs(model: Any, rows: Sequence[TokenIds], plain: Tensor) -> bool:
    """If so, the model is left prepared for it. A GPU gains more from few, large kernels."""
    if model.device.type != "cpu":
        return False
    own_attention = model.config._attn_implementation
    try:
        use_packed_attention(model)
        torch.testing.assert_close(packed_pass(model, rows), plain, atol=1e-3, rtol=1e-3)
    except Exception:  # It has an attention or positions of its own, as MPNet has.
        model.config._attn_implementation = own_attention
        return False
    return True


def _in_bfloat16(model: Any) -> Any:
    """A copy. Buffers, such as rotary frequencies, keep their precision."""
    rounded = {id(w): torch.nn.Parameter(w.bfloat16(), False) for w in model.parameters()}
    return copy.deepcopy(model, rounded)
