"""Whether the tree gives what plain passes give, for this model, device and precision."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from scorer_service.engine.contract import Prompt, PromptResult, TokenIds
from scorer_service.engine.job import Job
from scorer_service.engine.scheduler import Runner, run_alone

# The others change their frequencies with the length of the prompt, so prefixes cannot be shared.
STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn", "proportional"}
KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid"}
KNOWN_LAYERS |= {"attention", "mamba", "mlp", "moe"}
# Each takes effect only thousands of tokens in, where a short check cannot see it.
LONG_RANGE_SETTINGS = ("attention_chunk_size", "attn_temperature_tuning", "index_topk")
# The error in the log-probabilities, as a share of their spread over the vocabulary.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.15, torch.int8: 0.25}
SAMPLED_TOKENS = 256
CHUNK_TOKENS = 33  # One past a kernel's block, and it ends inside a branch.


def why_unsupported(config: Any) -> str | None:
    """What a text model's config rules out, in words that complete "because"."""
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        if (rope_type := parameters.get("rope_type", "default")) not in STATIC_ROPE_TYPES:
            return f"its rotary scaling, {rope_type}, depends on the length of the prompt"
    if unknown := set(getattr(config, "layer_types", None) or ()) - KNOWN_LAYERS:
        return f"it has {min(unknown)} layers"
    name = next((name for name in LONG_RANGE_SETTINGS if getattr(config, name, None)), None)
    return name and f"it sets {name}"


def awkward_results(runner: Runner, vocabulary: int) -> list[PromptResult]:
    """Siblings of one token and of several, a label prefix, and then a split of what was cached."""
    rng = random.Random(0)

    def tokens(count: int) -> TokenIds:
        return tuple(rng.choices(range(vocabulary), k=count))

    shared, labels = tokens(19), tuple((token,) for token in set(tokens(SAMPLED_TOKENS)))
    prefixed = tuple(labels[0] + label for label in labels)
    jobs = [
        [Prompt(shared, tokens(9), labels), Prompt(shared, tokens(7), prefixed)],
        [Prompt(shared[:6], tokens(2), labels), Prompt(shared, tokens(1), labels)],
    ]
    results = [r for prompts in jobs for r in run_alone(runner, Job(prompts, ""), CHUNK_TOKENS)]
    runner.drop_cache()
    return results


def why_different(
    found: Sequence[PromptResult], expected: Sequence[PromptResult], dtype: torch.dtype
) -> str | None:
    error = max(
        np.std(np.subtract(ours.log_probs, plain.log_probs)) / np.std(plain.log_probs)
        for ours, plain in zip(found, expected, strict=True)
    )
    if error <= TOLERANCES[dtype]:
        return None
    return f"its scores differ from those of plain passes, by {error:.1%} of their spread"
