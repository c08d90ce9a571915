"""Counts a GPU's peak memory beyond the weights, with no GPU: python -m benchmarks.gpu_memory

It runs the packed path on the meta device. What a packed kernel holds inside is not counted.
"""

import argparse
import random
import weakref
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.engine import SHAPES, run_together
from benchmarks.operations import Counting, _one_kernel
from benchmarks.workloads import WORKLOADS, Workload, random_prompts
from scorer_service.engine.batching import BATCH_TOKENS
from scorer_service.engine.hooks.kernels import Kernels
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.models.hardware import GIB, WORKING_BYTES
from scorer_service.models.speed_up import speed_up

CASES = {
    "8,000 tokens": Workload(8000, 1),
    "twenty tickets": WORKLOADS["ticket"]._replace(clients=20),
    "128 short": Workload(20, 1, clients=128),
    "128 questions": Workload(20, 128),
}


class PeakMemory(Counting):
    held = peak = 0

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self._storages |= _meta_storages([args, kwargs])  # A view of a weight takes nothing.
        for storage in _meta_storages(result):
            if storage not in self._storages:
                self._storages.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, nbytes: int) -> None:
        self.held += nbytes
        self.peak = max(self.peak, self.held)


def _meta_storages(values: Any) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in tree_leaves(values) if getattr(x, "is_meta", False)}


def peak_bytes(shape: str, case: Workload, cache_bytes: int, chunk_bytes: float) -> int:
    config = AutoConfig.for_model(**SHAPES[shape], tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    speed_up(model)
    runner = TreeRunner(HookedModel(model, Kernels(True, _one_kernel)), GIB, chunk_bytes)
    rng = random.Random(0)
    requests = [random_prompts(case, rng, config.vocab_size) for _ in range(case.clients)]
    with Counting():  # type: ignore[no-untyped-call]
        runner.pin((0,))
    runner.tree.cache_bytes = cache_bytes
    with (memory := PeakMemory()):
        run_together(runner, requests, BATCH_TOKENS["cuda"])
    return memory.peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5-4b")
    parser.add_argument("--cache-bytes", type=int, default=GIB // 4)
    parser.add_argument("--chunk-bytes", type=float, default=WORKING_BYTES // 2)
    given = parser.parse_args()
    for name, case in CASES.items():
        peak = peak_bytes(given.shape, case, given.cache_bytes, given.chunk_bytes)
        print(f"{name:<16}{peak / GIB:.2f} GiB", flush=True)
