"""Who runs in the next chunk. Plain arithmetic on token counts."""

import math
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")

# Enough rows to keep the matrix products efficient, and no more: short requests wait for a chunk.
BATCH_TOKENS = {"cpu": 512, "cuda": 8192}
# The oldest job gets this part of each chunk, and so does the one that has gone longest without
# running. So neither a stream of short jobs nor a long one can starve another.
SURE_SHARE = 1 / 4


def share_chunk(
    remaining: Mapping[T, int], batch_tokens: int, neglected: T | None = None
) -> dict[T, int]:
    """Divide a chunk among jobs, given oldest first with the tokens that each still needs.

    The shortest go first, and only whole: topping up with part of a long job would delay them.
    """
    shares: dict[T, int] = {}
    free = batch_tokens
    for job in (next(iter(remaining)), neglected):
        if job is not None and job not in shares and free:
            shares[job] = min(remaining[job], math.ceil(batch_tokens * SURE_SHARE), free)
            free -= shares[job]
    for rank, job in enumerate(sorted(remaining, key=remaining.__getitem__)):
        held = shares.get(job, 0)
        if remaining[job] > held + free:
            if rank == 0 and held + free > 0:
                shares[job] = _even_part(remaining[job], held + free)
            break
        shares[job] = remaining[job]
        free -= remaining[job] - held
    return shares


def _even_part(tokens: int, limit: int) -> int:
    """Equal parts avoid a last, tiny chunk, which would pay for a whole read of the weights."""
    return math.ceil(tokens / math.ceil(tokens / limit))
