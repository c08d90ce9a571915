"""Loads a language model into this process."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Fit
from scorer_service.judging.catalogue import ModelTraits, Readouts
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.readouts.plain import Plain
from scorer_service.models import check, checkpoint, engines, hardware
from scorer_service.models.int8_start import Int8Start
from scorer_service.models.int8_store import Int8Store
from scorer_service.models.loaded import MOST_QUEUE_TOKENS, LoadedModel, basis_of, tokenizer_of
from scorer_service.models.model_of_fits import bases_that_may_run, model_of
from scorer_service.models.precision import most_drift, sample_prompts
from scorer_service.models.prompt_file import load_template
from scorer_service.models.source import find_source
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)

DEFAULT_MODELS = {"cuda": "Qwen/Qwen3.5-4B", "cpu": "HuggingFaceTB/SmolLM3-3B"}
# About what a few cores compute before a request's deadline.
CPU_QUEUE_FLOP = 40e12


def load_local(settings: Settings, live: Sequence[Fit], fitting: bool) -> LoadedModel:
    device = hardware.choose_device(settings.device)
    dtype = hardware.choose_dtype(settings.dtype, device)
    hardware.hide_unusable_kernels(device, dtype)
    source = find_source(settings, model_of(live, settings, fitting) or DEFAULT_MODELS[device.type])
    logger.info("loading %s", source.checkpoint)

    # The small files first, so that an unusable model is refused before its weights download.
    config = checkpoint.load_config(source.checkpoint, source.revision)
    tokenizer = tokenizer_of(source, settings)
    own = load_template(source, settings, tokenizer, config) or Plain(ChatTokenizer(tokenizer))
    unsupported = check.why_unsupported(config.get_text_config())
    engines.refuse_unless_auto(settings.engine, unsupported)
    parameters = checkpoint.count_parameters(config)
    basis = replace(basis_of(source, None, own), parameters=parameters)
    fitted = bases_that_may_run(live, basis, settings, fitting)
    if not (quantised := checkpoint.check_quantisation(source.checkpoint, config, device)):
        hardware.require_room(device, parameters, dtype, source.name, bool(source.adapter))
    # The engine widens it.
    as_stored = dtype == torch.float32 and not (quantised or source.adapter)
    digests: list[str] = []

    def load_weights(digested: bool = True) -> Any:
        model = checkpoint.load_weights(
            source.checkpoint, None if as_stored else dtype, source.revision, device
        )
        fingerprint = checkpoint.fingerprint(model) if digested else ""
        if source.adapter:
            from scorer_service.models.adapter import merge_adapter  # PEFT is slow to import.

            model = merge_adapter(model, source.adapter)
        digests[:] = fingerprint, checkpoint.full_digest(model) if digested else ""
        return model

    runner, sizes = None, (settings.batch_tokens, settings.cache_bytes)
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if bound := most_drift(
        settings, device, None if quantised else parameters, fitted, layer_types
    ):
        if settings.engine == "reference":
            raise SetupError("SCORER_DTYPE=int8 needs the tree engine; use SCORER_ENGINE=auto")
        hardware.tune_host_memory()
        start = Int8Start(Int8Store(source, dtype, own.opening), dtype, own.opening)
        runner = unsupported or start.runner(load_weights, digests, sample_prompts(own), bound)
    if isinstance(runner, TreeRunner):
        engine, name, precision = engines.tree_engine(runner, device, *sizes), "tree", "int8"
    else:
        precision = str(dtype).removeprefix("torch.")
        if runner and settings.dtype == "int8":
            raise SetupError(f"SCORER_DTYPE=int8 cannot serve this model, because {runner}")
        if runner:
            logger.info("computing in %s and not in int8, because %s", precision, runner)
            gc.collect()
        engine, name = engines.start_engine(
            settings.engine, load_weights, dtype, *sizes, own.opening
        )
    affordable = int(CPU_QUEUE_FLOP / (2 * parameters)) if device.type == "cpu" else None
    context = getattr(config.get_text_config(), "max_position_embeddings", None)
    longest = min(context or settings.max_sequence_tokens, settings.max_sequence_tokens)
    return LoadedModel(
        source,
        Readouts(own, ModelTraits(engine.layers, parameters, longest, source.trained)),
        engine,
        replace(basis, weights=digests[0], precision=precision),
        f"{digests[1]} {dtype} {precision}",
        min(affordable or MOST_QUEUE_TOKENS, MOST_QUEUE_TOKENS),
        f"the {name} engine ({device}, {precision})",
    )
