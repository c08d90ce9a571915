"""Merges a PEFT LoRA into a model's weights, or says why it cannot be used whole."""

import re
from pathlib import Path
from typing import Any

from peft import LoraConfig, PeftConfig, get_peft_model
from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel

from scorer_service.errors import SetupError

WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
TOWER = re.compile(r"\.(visual|(vision|audio)_(tower|model)|multi_modal_projector|embed_vision)\.")


def merge_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    try:
        config = PeftConfig.from_pretrained(str(folder))
        stored = load_file(folder / WEIGHTS_FILE)
    except (OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
        raise SetupError(f"could not read the adapter in {folder}: {error}") from error
    if not isinstance(config, LoraConfig):
        raise SetupError(f"the adapter in {folder} is not a LoRA")

    if getattr(model, "is_quantized", False):
        raise SetupError("an adapter cannot be merged into quantised weights; use unquantised ones")
    renamed = str if hasattr(model.base_model, "language_model") else _text_only
    # No text reaches a vision or audio tower, so what was trained there changes no answer.
    tensors = {renamed(name): value for name, value in stored.items() if not TOWER.search(name)}

    # The tensors say what was trained. PEFT's patterns would skip what they do not find.
    targets = {
        name.removeprefix(PEFT_PREFIX).split(".lora_")[0] for name in tensors if ".lora_" in name
    }
    modules = dict(model.named_modules())
    if unmatched := sorted(targets - set(modules)) or ([] if targets else sorted(tensors)):
        raise SetupError(f"the adapter's tensors for {unmatched[0]} match no module of the model")
    config.target_modules = sorted(targets)
    config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern = {renamed(k): v for k, v in (config.rank_pattern or {}).items()}
    config.alpha_pattern = {renamed(k): v for k, v in (config.alpha_pattern or {}).items()}
    _untie_if_changed(model, targets)

    try:
        adapted: Any = get_peft_model(model, config)
        expected = set(get_peft_model_state_dict(adapted, save_embedding_layers=False))
        if missing := sorted(expected - set(tensors)):
            raise SetupError(f"the adapter lacks the tensor {missing[0]}")
        loaded: Any = set_peft_model_state_dict(adapted, tensors)
        if unexpected := loaded.unexpected_keys:
            raise SetupError(f"the adapter's tensor {unexpected[0]} matches no module of the model")
        merged: PreTrainedModel = adapted.merge_and_unload(safe_merge=True).eval()
    except (RuntimeError, ValueError) as error:
        raise SetupError(f"the adapter does not fit the model: {str(error)[:400]}") from error
    return merged.requires_grad_(False)


def _text_only(name: str) -> str:
    """An adapter trained with the vision tower in place names the text model one level deeper."""
    return re.sub(r"\blanguage_model\\?\.", "", name)  # In a pattern, the dot may be escaped.


def _untie_if_changed(model: Any, targets: set[str]) -> None:
    """In training, a LoRA on one of two tied matrices leaves the other as it was."""
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    changed = any(model.get_submodule(name) in (head, embeddings) for name in targets)
    if changed and head.weight is embeddings.weight:
        head.weight = nn.Parameter(head.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = False
