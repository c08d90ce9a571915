"""Whether the tree gives what plain passes give, for this model, device and precision."""

import contextlib
import functools
import itertools
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from scorer_service.engine.contract import Prompt, TokenIds
from scorer_service.engine.device import forward_pass, has_bfloat16
from scorer_service.engine.job import Job
from scorer_service.engine.outputs import decoder_layers, to_host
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
# Past a kernel's block, which has 32 tokens on a CPU and up to 256 on a GPU.
CPU_STEM_TOKENS, GPU_STEM_TOKENS = 36, 292
BRANCH_TOKENS, SPLIT_AT = 4, 6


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


class Check:
    """Two texts with one stem. Every prompt is the start of one, so one plain pass scores all."""

    def __init__(self, model: Any, dtype: torch.dtype | None = None) -> None:
        """Takes the baseline, so `model` must be as transformers made it. It is left unchanged."""
        rng, vocabulary = random.Random(0), range(model.config.get_text_config().vocab_size)

        def tokens(count: int) -> TokenIds:
            return tuple(rng.choices(vocabulary, k=count))

        stem = tokens(CPU_STEM_TOKENS if model.device.type == "cpu" else GPU_STEM_TOKENS)
        first, second = ((t, *tokens(BRANCH_TOKENS - 1)) for t in sorted(rng.sample(vocabulary, 2)))
        self._sampled, prefix = list(set(tokens(SAMPLED_TOKENS))), tokens(1)
        labels = tuple((token,) for token in self._sampled)
        self.sample = Prompt((), stem, labels)  # For a pass whose results do not matter.
        self.opening = stem[:1]  # Public, so that a runner can pin it.
        prompt = functools.partial(Prompt, public=len(self.opening))
        self._jobs = [
            # One chunk has a long segment and its branches. It ends two tokens early, which
            # leaves a chunk of single tokens: the end of a branch, and a label's prefix.
            [prompt(stem, first, labels), prompt(stem, second, tuple(prefix + x for x in labels))],
            [prompt(stem, second[:1], labels)],  # One token alone, on what was cached.
            # A split of what was cached, and both of its parts.
            [
                prompt(stem[:SPLIT_AT], stem[SPLIT_AT : SPLIT_AT + 2], labels),
                prompt(stem, first[:2], labels),
            ],
        ]
        self._chunk_tokens = len(stem + first + second + prefix) - 2
        # torch's plain bf16 products are very slow on a CPU that has to emulate them.
        emulated = not (has_bfloat16(model.device) or getattr(model, "is_quantized", False))
        widens = model.dtype != torch.float32 and (dtype == torch.float32 or emulated)
        with _in_float32(model) if widens else contextlib.nullcontext():
            self._expected = self._plain_pass(model, [stem + x + prefix for x in (first, second)])

    def why_different(self, runner: Runner, dtype: torch.dtype) -> str | None:
        results = [
            r for job in self._jobs for r in run_alone(runner, Job(job, ""), self._chunk_tokens)
        ]
        runner.drop_cache()
        found = np.array([result.log_probs for result in results])
        error = ((found - self._expected).std(1) / self._expected.std(1)).max()
        if error <= TOLERANCES[dtype]:
            return None
        return f"its scores differ from those of plain passes, by {error:.1%} of their spread"

    @forward_pass()
    def _plain_pass(self, model: Any, texts: list[TokenIds]) -> Any:
        """[prompts, labels], but for a constant in each row."""
        read = [p.token_ids + p.labels[0][:-1] for job in self._jobs for p in job]
        rows = [next(i for i, text in enumerate(texts) if text[: len(r)] == r) for r in read]
        inputs, ends = (
            torch.tensor(x, device=model.device) for x in (texts, [len(r) for r in read])
        )
        logits = model(input_ids=inputs, use_cache=False, logits_to_keep=ends - 1).logits
        return to_host(logits[rows, list(range(len(read)))][:, self._sampled].float()).numpy()


@contextlib.contextmanager
def _in_float32(model: Any) -> Iterator[None]:
    """Each layer is widened only while it runs, so that the model is never held twice."""

    def tensors(module: nn.Module) -> set[Tensor]:
        both = itertools.chain(module.parameters(), module.buffers())
        return {tensor for tensor in both if tensor.is_floating_point()}

    def widen(some: Iterable[Tensor], stack: contextlib.ExitStack) -> None:
        for tensor in some:
            stack.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.float()

    layers = decoder_layers(model)
    with contextlib.ExitStack() as whole, contextlib.ExitStack() as running:

        def begin(layer: nn.Module, _inputs: object) -> None:
            running.close()
            with torch.inference_mode(False):  # A weight cannot take an inference tensor's data.
                widen(tensors(layer), running)

        widen(tensors(model) - tensors(layers), whole)
        for layer in layers:
            whole.enter_context(layer.register_forward_pre_hook(begin))
        yield
