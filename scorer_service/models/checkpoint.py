"""Loads a model's files: safetensors only, and never code that comes with them."""

import contextlib
import copy
import ctypes
import hashlib
import json
import mmap
import re
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.quantizers.auto import AutoHfQuantizer

from scorer_service.errors import SetupError

CPU = torch.device("cpu")
SCALE_NAME = re.compile(r"\.(weight|input)_(\w+_)?scale|\.scales$")


def load_config(source: str, revision: str | None = None) -> Any:
    with _explained(source):
        return AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)


def count_parameters(config: Any) -> int:
    with _explained(config.name_or_path), torch.device("meta"):
        model = _auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=False)
    return int(model.num_parameters())


def check_quantisation(source: str, config: Any, device: torch.device = CPU) -> bool:
    """Whether it is quantised. transformers would skip a method that it does not know."""
    holders = config, config.get_text_config()
    if not (settings := next(filter(None, map(_quantisation, holders)), None)):
        return False
    try:
        if not AutoHfQuantizer.supports_quant_method(settings):
            raise ValueError(f"it does not know the method {settings['quant_method']}")
        quantiser = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
        quantiser.validate_environment(device_map={"": device}, weights_only=True)
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise SetupError(
            f"{source} is quantised, and transformers cannot load it here: "
            f"{' '.join(str(error).split()).rstrip('.')}. "
            "Or use an unquantised checkpoint, or SCORER_ENGINE=vllm"
        ) from None
    return True


def load_tokenizer(source: str, revision: str | None = None) -> Any:
    with _explained(source):
        return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=False)


def load_weights(
    source: str, dtype: torch.dtype | None, revision: str | None = None, device: torch.device = CPU
) -> PreTrainedModel:
    """With no `dtype`, the weights keep their stored precision, to be widened to fp32 later."""
    config = load_config(source, revision)
    # torch's fused attention has no soft cap, and older transformers drop it without a word.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    with _explained(source):
        loaded = _auto_class(config).from_pretrained(
            source,
            dtype=dtype or _stored_dtype(source, revision),
            device_map={"": device},
            attn_implementation="eager" if capped else None,
            use_safetensors=True,
            revision=revision,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model: PreTrainedModel = loaded[0]
    if not dtype and any(b.is_floating_point() and b.itemsize < 4 for b in model.buffers()):
        return load_weights(source, torch.float32, revision, device)  # A constant was rounded.
    # transformers would fill these with random numbers and carry on.
    if missing := sorted(loaded[1]["missing_keys"]):
        raise SetupError(f"{source} lacks {len(missing)} of its weights, such as {missing[0]}")
    # Some tools leave no note in the config that they have quantised the weights.
    if scales := sorted(filter(SCALE_NAME.search, loaded[1]["unexpected_keys"])):
        raise SetupError(
            f"{source} is quantised in a way that transformers cannot load: it ignores {scales[0]}"
        )
    _release_pages_when_dropped(model)
    return model.requires_grad_(False)


def fingerprint(model: PreTrainedModel) -> str:
    """From a sample of every weight. It is the same in either precision, and ignores names."""
    samples = sorted(
        weight.flatten()[:: weight.numel() // 64 + 1].bfloat16().float().cpu().numpy().tobytes()
        for weight in model.parameters()
    )
    return hashlib.sha256(b"".join(samples)).hexdigest()[:16]


def full_digest(model: PreTrainedModel) -> str:
    """From the config and every byte of the weights, so the precision counts too."""
    config = model.config.to_diff_dict() | {"_name_or_path": "", "transformers_version": ""}
    digest = xxhash.xxh3_128(json.dumps(config, sort_keys=True, default=str).encode())
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def weight_files(source: str, revision: str | None) -> list[Path]:
    with _explained(source):
        folder = source if Path(source).is_dir() else _downloaded(source, revision)
    return sorted(Path(folder).glob("model*.safetensors"))


def _auto_class(config: Any) -> Any:
    """The text model alone where there is one, unless quantised layers are listed by full name."""
    has_tower = config.get_text_config() is not config
    whole = _quantisation(config) or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForImageTextToText if has_tower and whole else AutoModelForCausalLM


def _stored_dtype(source: str, revision: str | None) -> torch.dtype:
    """From the files, as a config can name fewer bits than they hold."""
    found = set()
    for path in weight_files(source, revision):
        with safe_open(path, "pt") as file:
            found |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    return {"BF16": torch.bfloat16, "F16": torch.float16}.get("".join(found), torch.float32)


def _downloaded(source: str, revision: str | None) -> str:
    return str(snapshot_download(source, revision=revision, allow_patterns="model*.safetensors"))


def _release_pages_when_dropped(model: PreTrainedModel) -> None:
    """The weights map their file, which stays in memory whole until the last of them is gone."""
    for storage in (weight.untyped_storage() for weight in model.parameters() if weight.is_cpu):
        start = storage.data_ptr() + -storage.data_ptr() % mmap.PAGESIZE
        size = (storage.data_ptr() + storage.nbytes() - start) // mmap.PAGESIZE * mmap.PAGESIZE
        if sys.platform == "linux" and size > 0 and not storage.resizable():
            pages = ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED
            weakref.finalize(storage, ctypes.CDLL(None).madvise, *pages).atexit = False


def _quantisation(config: Any) -> Any:
    return getattr(config, "quantization_config", None)


@contextlib.contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise SetupError(
            f"could not load the model {source}: {error}\n"
            "SCORER_MODEL or --model takes a Hugging Face id or a folder with safetensors weights."
        ) from error
