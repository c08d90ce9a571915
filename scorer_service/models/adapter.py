"""Merges a PEFT LoRA into a model's weights, or says why it cannot be used whole."""

import itertools
import re
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, get_peft_model
from peft.utils import TrainableTokensWrapper, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from scorer_service.errors import SetupError
from scorer_service.models.merge_check import check_layers, record_layers
from scorer_service.models.source import TOKENIZER_FILE

WEIGHTS_FILE = "adapter_model.safetensors"
PEFT_PREFIX = "base_model.model."
TOWER = re.compile(r"\.(visual|(vision|audio)_(tower|model)|multi_modal_projector|embed_vision)\.")
# PEFT saves these second copies along with the embeddings, and never reads them.
SPARE = re.compile(r"\.(modules_to_save\.weight|token_adapter\.trainable_tokens_delta)$")
# These leave the base weights alone, or change them in a way that the weights alone decide. Others
# change them by chance or by the training data, and the adapter does not record how.
REPEATABLE_INITS = {"true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"}
REPEATABLE_INITS |= {"pissa", "olora", "loftq"}


def merge_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    config, stored = _read(folder)
    if getattr(model, "is_quantized", False):
        raise SetupError("an adapter cannot be merged into quantised weights; use unquantised ones")
    renamed = str if hasattr(model.base_model, "language_model") else _text_only
    # No text reaches a vision or audio tower, so what was trained there changes no answer.
    tensors = {renamed(name): value for name, value in stored.items() if not TOWER.search(name)}
    for option in "target_modules", "target_parameters", "rank_pattern", "alpha_pattern":
        setattr(config, option, _each_renamed(getattr(config, option), renamed))
    _target_what_was_trained(config, tensors, model)

    try:
        grown = _resize_vocabulary(model, config, tensors)
        if grown and not (folder / TOKENIZER_FILE).exists():
            raise SetupError(f"the adapter adds tokens; save its {TOKENIZER_FILE} in {folder}")
        merged = _merge(model, config, tensors)
    except SetupError:
        raise
    except Exception as error:  # PEFT raises every kind, and no user's text is involved.
        raise SetupError(f"the adapter does not fit the model: {str(error)[:400]}") from error
    if unset := [name for name in grown if merged.get_parameter(name).isnan().any()]:
        raise SetupError(f"the adapter adds tokens, but lacks their rows of {unset[0]}")
    return merged.requires_grad_(False)


def _read(folder: Path) -> tuple[LoraConfig, dict[str, Tensor]]:
    try:
        config = PeftConfig.from_pretrained(str(folder))
        tensors = load_file(folder / WEIGHTS_FILE)
    except (ImportError, OSError, ValueError, TypeError, KeyError, SafetensorError) as error:
        raise SetupError(f"could not read the adapter in {folder}: {error}") from error
    if not isinstance(config, LoraConfig):
        raise SetupError(f"the adapter in {folder} is not a LoRA")
    if str(config.init_lora_weights).lower() not in REPEATABLE_INITS:
        raise SetupError(
            f"the adapter was trained on base weights that init_lora_weights="
            f"{config.init_lora_weights} had changed, and that change cannot be repeated. Save it "
            "with PEFT's path_initial_model_for_weight_conversion, or save the merged weights"
        )
    return config, tensors


def _text_only(name: str) -> str:
    """An adapter trained with the vision tower in place names the text model one level deeper."""
    return re.sub(r"\blanguage_model\\?\.", "", name)  # In a pattern, the dot may be escaped.


def _each_renamed(names: Any, renamed: Any) -> Any:
    if isinstance(names, dict):
        return {renamed(name): value for name, value in names.items()}
    return renamed(names) if isinstance(names, str) else names and list(map(renamed, names))


def _target_what_was_trained(config: LoraConfig, tensors: dict[str, Tensor], model: Any) -> None:
    """The config's patterns may be written for the model with its towers."""
    targets = {
        name.removeprefix(PEFT_PREFIX).split(".lora_")[0] for name in tensors if ".lora_" in name
    }
    # The tensors of experts, and of layers that PEFT wraps twice, have names that only it can map.
    if targets and targets <= dict(model.named_modules()).keys() and not config.target_parameters:
        config.target_modules = sorted(targets)
        config.layers_to_transform = config.layers_pattern = None


def _resize_vocabulary(model: Any, config: LoraConfig, tensors: dict[str, Tensor]) -> list[str]:
    """To the size that it had in training. Returns the weights that grew; new rows are NaN."""
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    names = "|".join(re.escape(name) for name, layer in model.named_modules() if layer in layers)
    whole = re.compile(rf"{PEFT_PREFIX}({names})(\.token_adapter|\.base_layer)*\.weight")
    stored = [len(value) for name, value in tensors.items() if whole.fullmatch(name)]
    trained = config.trainable_token_indices or []
    rows = itertools.chain(*trained.values()) if isinstance(trained, dict) else trained
    size = max(stored or [len(layers[0].weight), *(row + 1 for row in rows)])
    if size == len(layers[0].weight):
        return []
    before = {name: weight.shape for name, weight in model.named_parameters()}
    model.resize_token_embeddings(size, mean_resizing=False)
    grown = [name for name, shape in before.items() if model.get_parameter(name).shape > shape]
    for name in grown:
        model.get_parameter(name).data[before[name][0] :] = torch.nan
    return grown


def _merge(model: Any, config: LoraConfig, tensors: dict[str, Tensor]) -> PreTrainedModel:
    layers = dict(model.named_modules())
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    adapted: Any = get_peft_model(model, config).eval()
    _load_whole(adapted, tensors)
    wrapped = [name for name, layer in model.named_modules() if layers.get(name, layer) != layer]
    ends = [name for name, layer in layers.items() if layer in (head, embeddings)]
    calls = record_layers(adapted, model, {*wrapped, *ends})

    # In training, a change to one of two tied matrices leaves the other as it was. They are untied
    # only now, because what PEFT builds depends on the tie.
    if untied := head.weight is embeddings.weight and set(wrapped) & set(ends):
        head.weight = nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    for layer in map(model.get_submodule, ends):
        # PEFT would leave trained tokens unmerged where a LoRA lies on top of them.
        if isinstance(inner := getattr(layer, "base_layer", None), TrainableTokensWrapper):
            layer.base_layer = inner.unload_and_optionally_merge_module(True, True, None)
    merged: Any = adapted.merge_and_unload(safe_merge=True).eval()
    if untied:
        head, embeddings = merged.get_output_embeddings(), merged.get_input_embeddings()
        merged.config.tie_word_embeddings = torch.equal(head.weight, embeddings.weight)
        if merged.config.tie_word_embeddings:
            head.weight = embeddings.weight
    check_layers(merged, calls)
    return merged  # type: ignore[no-any-return]


def _load_whole(adapted: Any, tensors: dict[str, Tensor]) -> None:
    """PEFT would skip a tensor that it cannot place, and make up one that is missing."""
    try:
        loaded: Any = set_peft_model_state_dict(adapted, tensors)
    except KeyError as error:
        raise SetupError(f"the adapter lacks the tensor {error.args[0]}") from error
    if unexpected := [key for key in loaded.unexpected_keys if not SPARE.search(key)]:
        raise SetupError(f"the adapter's tensor {unexpected[0]} matches no module of the model")
    expected = get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if missing := [key for key in loaded.missing_keys if ".lora_" in key or key in expected]:
        raise SetupError(f"the adapter lacks the tensor {missing[0].replace('.default', '')}")
