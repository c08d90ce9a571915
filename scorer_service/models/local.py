"""Loads a language model into this process."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis
from scorer_service.judging.catalogue import ModelTraits, Readouts
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.readouts.plain import Plain
from scorer_service.models import check, checkpoint, engines, hardware, int8
from scorer_service.models.loaded import MOST_QUEUE_TOKENS, LoadedModel, basis_of, tokenizer_of
from scorer_service.models.prompt_file import load_template
from scorer_service.models.source import find_source
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)

DEFAULT_MODELS = {"cuda": "Qwen/Qwen3.5-4B", "cpu": "HuggingFaceTB/SmolLM3-3B"}
# About what a few cores compute before a request's deadline.
CPU_QUEUE_FLOP = 40e12


def load_local(settings: Settings, fitted: Sequence[Basis]) -> LoadedModel:
    device = hardware.choose_device(settings.device)
    dtype = hardware.choose_dtype(settings.dtype, device)
    hardware.hide_unusable_kernels(device, dtype)
    source = find_source(settings, _model_of(fitted, settings) or DEFAULT_MODELS[device.type])
    logger.info("loading %s", source.checkpoint)

    # The small files first, so that an unusable model is refused before its weights download.
    config = checkpoint.load_config(source.checkpoint, source.revision)
    tokenizer = tokenizer_of(source, settings)
    own = load_template(source, settings, tokenizer, config) or Plain(ChatTokenizer(tokenizer))
    engines.refuse_unless_auto(settings.engine, check.why_unsupported(config.get_text_config()))
    parameters = checkpoint.count_parameters(config)
    if not (quantised := checkpoint.check_quantisation(source.checkpoint, config, device)):
        hardware.require_room(device, parameters, dtype, source.name, bool(source.adapter))
    as_stored = dtype == torch.float32 and not (
        quantised or source.adapter
    )  # The engine widens it.
    is_int8 = settings.dtype == "int8"
    precision = "int8" if is_int8 else str(dtype).removeprefix("torch.")
    digests: list[str] = []

    def load_weights() -> Any:
        model = checkpoint.load_weights(
            source.checkpoint, None if as_stored else dtype, source.revision, device
        )
        fingerprint = checkpoint.fingerprint(model)
        if source.adapter:
            from scorer_service.models.adapter import merge_adapter  # PEFT is slow to import.

            model = merge_adapter(model, source.adapter)
        digests[:] = fingerprint, f"{checkpoint.full_digest(model)} {dtype} {precision}"
        return model

    engine, name = engines.start_engine(
        settings.engine,
        load_weights,
        dtype,
        settings.batch_tokens,
        settings.cache_bytes,
        own.opening,
        is_int8,
    )
    if is_int8 and not int8.has_int8_hardware():
        logger.warning(
            "this CPU has neither VNNI nor AMX, so int8 is slower than SCORER_DTYPE=auto"
        )
    elif (
        device.type == "cpu"
        and name == "tree"
        and settings.dtype == "auto"
        and int8.has_int8_hardware()
    ):
        logger.info("SCORER_DTYPE=int8 would be faster on this CPU, and a little less exact")
    affordable = int(CPU_QUEUE_FLOP / (2 * parameters)) if device.type == "cpu" else None
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    longest = min(context or settings.max_sequence_tokens, settings.max_sequence_tokens)
    return LoadedModel(
        source,
        Readouts(own, ModelTraits(engine.layers, parameters, longest, source.trained)),
        engine,
        replace(basis_of(source, digests[0], own), precision=precision),
        digests[1],
        min(affordable or MOST_QUEUE_TOKENS, MOST_QUEUE_TOKENS),
        f"the {name} engine ({device}, {precision})",
    )


def _model_of(fitted: Sequence[Basis], settings: Settings) -> str | None:
    """So that a new default model strands no folder of fits."""
    if settings.model or settings.adapter or not (names := sorted({b.model for b in fitted})):
        return None
    if len(names) > 1:
        raise SetupError(
            f"the live fits in {settings.fits} were made with {' and '.join(names)}, and a server "
            "has one model. Make versions of one model live with `scorer fits use`, or fit the "
            "others again into a folder of their own"
        )
    if "/" not in names[0] and not Path(names[0]).is_dir():
        raise SetupError(
            f"the fits in {settings.fits} were made with the weights in a folder named "
            f"{names[0]}. Set SCORER_MODEL to its path"
        )
    return names[0]
