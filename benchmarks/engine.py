"""The engine alone, on random weights: python -m benchmarks.engine --help

Needs only torch and transformers, and downloads nothing.
"""

import argparse
import asyncio
import copy
import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.padded import score_padded
from benchmarks.timing import Ceiling, median_seconds, needed_flops, report
from benchmarks.workloads import WORKLOADS, Workload, random_prompts
from scorer_service.engine.batching import BATCH_TOKENS, share_chunk
from scorer_service.engine.contract import Prompt
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.job import Job
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.models.hardware import (
    choose_device,
    choose_dtype,
    divide_memory,
    hide_unusable_kernels,
    tune_host_memory,
)
from scorer_service.models.speed_up import speed_up

QWEN3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248_320, "head_dim": 256}
SHAPES: dict[str, dict[str, Any]] = {
    "smollm2-360m": {
        "model_type": "llama",
        "vocab_size": 49_152,
        "hidden_size": 960,
        "intermediate_size": 2560,
        "num_hidden_layers": 32,
        "num_attention_heads": 15,
        "num_key_value_heads": 5,
    },
    "qwen3.5-0.8b": QWEN3_5
    | {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "qwen3.5-4b": QWEN3_5
    | {
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 32,
    },
}
CASES = WORKLOADS | {
    "long": Workload(984, 1),
    "six": Workload(50, 6),
    "eight": Workload(50, 8, options=2),
}


def run_together(runner: TreeRunner, requests: Sequence[list[Prompt]], batch_tokens: int) -> None:
    jobs = [Job(prompts, "") for prompts in requests]
    for job in jobs:
        runner.admit(job)
    while remaining := {job: left for job in jobs if (left := runner.remaining_tokens(job))}:
        runner.run(share_chunk(remaining, batch_tokens))
    for job in jobs:
        runner.release(job)


async def main(arguments: argparse.Namespace) -> None:
    device = choose_device(arguments.device)
    dtype = choose_dtype(arguments.dtype, device)
    hide_unusable_kernels(device, dtype)
    config = AutoConfig.for_model(**SHAPES[arguments.shape], tie_word_embeddings=True)
    with device:
        stock = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    tune_host_memory()
    speed_up(own := copy.deepcopy(stock))
    runner = TreeRunner(HookedModel(own), *divide_memory(device, cache_bytes=0))
    runner.pin((0,))  # As a server does. It shows the runner how large a kept node is.
    batch_tokens = arguments.batch_tokens or BATCH_TOKENS[device.type]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{arguments.shape}, {hardware}, {dtype}")
    rng = random.Random(0)

    async def tree(requests: Sequence[list[Prompt]]) -> None:
        """On this thread, as the peer is: a second pool of OpenMP threads would slow both."""
        run_together(runner, requests, batch_tokens)

    async def padded(requests: Sequence[list[Prompt]]) -> None:
        score_padded(stock, [prompt for prompts in requests for prompt in prompts])

    def draw(case: Workload) -> list[list[Prompt]]:
        return [random_prompts(case, rng, config.vocab_size) for _ in range(case.clients)]

    runners = {"tree": tree} | ({"padded": padded} if arguments.padded_rounds else {})
    await median_seconds(runners, lambda: draw(CASES["single"]), dict.fromkeys(runners, 1))
    rounds = {"tree": arguments.rounds, "padded": arguments.padded_rounds}
    for name in arguments.only or CASES:
        ceiling = Ceiling(device, dtype)
        seconds = await median_seconds(runners, partial(draw, CASES[name]), rounds, ceiling.measure)
        flops = needed_flops(
            config, [prompt for prompts in draw(CASES[name]) for prompt in prompts]
        )
        report(name, seconds, flops, ceiling.flops)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5-0.8b")
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--padded-rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))
