"""Counts a GPU's operations for a request, with no GPU: python -m benchmarks.operations

It runs the packed path on the meta device. A packed kernel's call counts as one, a view as none.
"""

import argparse
import random
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine import SHAPES, run_together
from benchmarks.workloads import WORKLOADS, Workload, random_prompts
from scorer_service.engine.batching import BATCH_TOKENS
from scorer_service.engine.hooks.kernels import Kernels
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.models.speed_up import speed_up

CASES = {
    "ticket": WORKLOADS["ticket"],
    "one question": Workload(100, 1),
    "77 options": WORKLOADS["wide"],
    "255 options": Workload(20, 1, options=255),
    "twenty tickets": WORKLOADS["ticket"]._replace(clients=20),
}
NO_WORK = ("empty", "new_empty", "_unsafe_view", "detach", "lift_fresh")


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            result: Any = torch.zeros_like(args[0], device="cpu")  # A meta tensor has no values.
        elif op._opname == "_local_scalar_dense" and args[0].is_meta:
            result = False
        elif (
            op._opname != "rms_norm"
            and (parts := self._in_parts(op, args, kwargs)) is not NotImplemented
        ):
            return parts
        else:
            result = op(*args, **kwargs)
        on_device = any(getattr(x, "is_meta", False) for x in tree_leaves([args, result]))
        self.count += on_device and not op.is_view and not op._opname.startswith(NO_WORK)
        return result

    def _in_parts(self, op: Any, args: Any, kwargs: Any) -> Any:
        """An operation that torch builds from others counts as those."""
        with self:
            return op.decompose(*args, **kwargs)


def _one_kernel(*inputs: Any) -> tuple[Tensor, Tensor]:
    """Stands for flash-linear-attention, with the casts that come before it."""
    query, key, value, _, beta, matrices, _ = inputs
    _, _, value, _ = (x.bfloat16().contiguous() for x in (query, key, value, beta))
    return value.clone(), torch.empty_like(matrices)


def count_operations(shape: str) -> dict[str, int]:
    config = AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    speed_up(model)
    runner = TreeRunner(HookedModel(model, Kernels(True, _one_kernel)), cache_bytes=2**34)
    rng, counts = random.Random(0), {}
    for name, case in CASES.items():
        requests = [random_prompts(case, rng, config.vocab_size) for _ in range(case.clients)]
        with Counting() as counting:  # type: ignore[no-untyped-call]
            run_together(runner, requests, BATCH_TOKENS["cuda"])
        counts[name] = counting.count
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5-4b")
    for name, count in count_operations(parser.parse_args().shape).items():
        print(f"{name:<16}{count}")
