"""Loads a model's files: safetensors only, and never code that comes with them."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from scorer_service.errors import SetupError

SCALE_NAME = re.compile(r"\.(weight|input)_(\w+_)?scale|\.scales$")


def load_config(source: str, revision: str | None = None) -> Any:
    """The text model's config, also where it sits beside a vision tower's."""
    with _explained(source):
        whole = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    config = whole.get_text_config()
    # transformers would load the text model alone, and take the packed weights for real ones.
    if config is not whole and getattr(whole, "quantization_config", None):
        raise SetupError(
            f"{source} is quantised, and its text model cannot be loaded with the scales. "
            "Use an unquantised checkpoint, or SCORER_ENGINE=vllm"
        )
    return config


def load_tokenizer(source: str, revision: str | None = None) -> Any:
    with _explained(source):
        return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)


def load_weights(source: str, dtype: torch.dtype, revision: str | None = None) -> PreTrainedModel:
    with _explained(source):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            use_safetensors=True,
            revision=revision,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    # transformers would fill these with random numbers and carry on.
    if missing := sorted(loaded[1]["missing_keys"]):
        raise SetupError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    # It also skips a way of quantising that it does not know.
    if scales := sorted(filter(SCALE_NAME.search, loaded[1]["unexpected_keys"])):
        raise SetupError(
            f"{source} is quantised in a way that transformers cannot load: it ignores {scales[0]}"
        )
    return model.requires_grad_(False)


def fingerprint(model: PreTrainedModel) -> str:
    """From a sample of every weight. It is the same in either precision, and ignores names."""
    samples = sorted(
        weight.flatten()[:: weight.numel() // 64 + 1].bfloat16().float().numpy().tobytes()
        for weight in model.parameters()
    )
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]


def full_digest(model: PreTrainedModel) -> str:
    """From the config and every byte of the weights, so the precision counts too."""
    config = model.config.to_diff_dict() | {"_name_or_path": "", "transformers_version": ""}
    digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True, default=str).encode())
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise SetupError(
            f"could not load the model {source}: {error}\n"
            "SCORER_MODEL or --model takes a Hugging Face id or a folder with safetensors weights."
        ) from error
