"""The gated delta rule over runs of tokens that lie end to end.

Token by token: S <- exp(g) S;  S <- S + k (beta (v - S'k))';  output S'q.
Both versions take queries and keys as [tokens, heads, key size], of unit length and with the query
already scaled; values as [tokens, heads, value size]; g and beta as [tokens, heads]; and each
run's S as [runs, heads, key size, value size]. They return the outputs and each run's last S.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

CPU_BLOCK_TOKENS, GPU_BLOCK_TOKENS = 32, 64


class Packing(NamedTuple):
    lengths: list[int]
    bounds: Tensor  # [runs + 1]
    host_bounds: Tensor

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Packing":
        bounds = torch.tensor([0, *lengths]).cumsum(0)
        return cls(lengths, bounds.to(device), bounds)


DeltaRule = Callable[
    [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Packing], tuple[Tensor, Tensor]
]


def torch_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, s: Tensor, packing: Packing
) -> tuple[Tensor, Tensor]:
    runs = zip(*(x.split(packing.lengths) for x in (query, key, value, g, beta)), s, strict=True)
    outputs, ends = zip(*(_one_run(*run) for run in runs), strict=True)
    return torch.cat(outputs), torch.stack(ends)


def _one_run(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, s: Tensor
) -> tuple[Tensor, Tensor]:
    """Within a block the corrections depend on each other linearly: one triangular solve."""
    outputs = []
    block = CPU_BLOCK_TOKENS if query.is_cpu else GPU_BLOCK_TOKENS
    inputs = (x.transpose(0, 1).split(block, 1) for x in (query, key, value, g, beta))
    for q, k, v, log_decay, rate in zip(*inputs, strict=True):
        size = q.shape[1]
        total = log_decay.cumsum(1).unsqueeze(2)  # [heads, size, 1]
        between = (total - total.mT).tril_().exp_().tril_()  # Decay from token j to token i.
        since_start = total.exp()
        both = torch.cat([k, q], 1)
        key_key, query_key = (both @ k.mT).unflatten(1, (2, size)).mul_(between[:, None]).unbind(1)
        predicted, output = (both @ s).unflatten(1, (2, size)).mul_(since_start[:, None]).unbind(1)

        mixing = torch.linalg.solve_triangular(
            key_key * rate.unsqueeze(2), rate.diag_embed(), upper=False, unitriangular=True
        )
        correction = mixing @ (v - predicted)
        outputs.append(torch.baddbmm(output, query_key, correction).transpose(0, 1))
        until_end = between[:, -1].unsqueeze(2)
        s = (s * since_start[:, -1:]).baddbmm_((k * until_end).mT, correction)
    return torch.cat(outputs), s


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, s: Tensor, packing: Packing
) -> tuple[Tensor, Tensor]:
    """flash-linear-attention's kernel, which takes only 16 bits."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, rate = (x[None].bfloat16().contiguous() for x in (query, key, value, beta))
    bounds = {"cu_seqlens": packing.bounds, "cu_seqlens_cpu": packing.host_bounds}
    output, ends = chunk_gated_delta_rule(
        q, k, v, g=g[None], beta=rate, scale=1.0, initial_state=s, output_final_state=True, **bounds
    )
    return output[0], ends
