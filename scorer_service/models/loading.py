"""From settings to a model that is loaded and checked."""

import logging
from typing import Any, NamedTuple

import torch

from scorer_service.engine.contract import Engine
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.readouts.catalogue import Readouts
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION
from scorer_service.models import check, checkpoint, engines, hardware, remote
from scorer_service.models.source import ModelSource, find_source
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)

DEFAULT_MODELS = {"cuda": "Qwen/Qwen3.5-4B", "cpu": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
MOST_QUEUE_TOKENS = 2**18
# About what a few cores compute before a request's deadline.
CPU_QUEUE_FLOP = 40e12


class LoadedModel(NamedTuple):
    source: ModelSource
    readouts: Readouts
    engine: Engine
    basis: Basis
    engine_digest: str
    context_tokens: int | None
    queue_tokens: int
    description: str


def load(settings: Settings) -> LoadedModel:
    return _remote(settings) if settings.engine == "vllm" else _local(settings)


def _local(settings: Settings) -> LoadedModel:
    device = hardware.choose_device(settings.device)
    dtype = hardware.choose_dtype(settings.dtype, device)
    hardware.hide_unusable_kernels(device, dtype)
    source = find_source(settings, DEFAULT_MODELS[device.type])
    logger.info("loading %s", source.checkpoint)

    # The small files first, so that an unusable model is refused before its weights download.
    config = checkpoint.load_config(source.checkpoint, source.revision)
    plain = Plain(ChatTokenizer(_tokenizer(source, settings)))
    engines.refuse_unless_auto(settings.engine, check.why_unsupported(config.get_text_config()))
    parameters = checkpoint.count_parameters(config)
    if not (quantised := checkpoint.check_quantisation(source.checkpoint, config, device)):
        hardware.require_room(device, parameters * dtype.itemsize, source.name)
    as_stored = dtype == torch.float32 and not (
        quantised or source.adapter
    )  # The engine widens it.
    digests: list[str] = []

    def load_weights() -> Any:
        model = checkpoint.load_weights(
            source.checkpoint, None if as_stored else dtype, source.revision, device
        )
        fingerprint = checkpoint.fingerprint(model)
        if source.adapter:
            from scorer_service.models.adapter import merge_adapter  # PEFT is slow to import.

            model = merge_adapter(model, source.adapter)
        digests[:] = fingerprint, f"{checkpoint.full_digest(model)} {dtype}"
        return model

    engine, name = engines.start_engine(
        settings.engine, load_weights, dtype, settings.batch_tokens, settings.cache_bytes
    )
    affordable = int(CPU_QUEUE_FLOP / (2 * parameters)) if device.type == "cpu" else None
    return LoadedModel(
        source,
        Readouts(plain, engine.layers),
        engine,
        _basis(source, digests[0], plain, settings),
        digests[1],
        getattr(config.get_text_config(), "max_position_embeddings", None),
        min(affordable or MOST_QUEUE_TOKENS, MOST_QUEUE_TOKENS),
        f"the {name} engine ({device}, {str(dtype).removeprefix('torch.')})",
    )


def _remote(settings: Settings) -> LoadedModel:
    if settings.adapter:
        raise SetupError("SCORER_ADAPTER needs a local engine; give vLLM the merged weights")
    served = remote.find_remote_model(settings)
    source = find_source(settings, served.checkpoint)
    tokenizer = _tokenizer(source, settings)
    plain = Plain(ChatTokenizer(tokenizer))
    remote.check_tokens(settings, served, tokenizer)
    engine = remote.engine_for(settings, served.id)
    return LoadedModel(
        source,
        Readouts(plain, engine.layers),
        engine,
        _basis(source, None, plain, settings),
        f"vLLM {served.checkpoint}",
        served.max_model_len - 1,  # vLLM needs room for the one token that it samples.
        MOST_QUEUE_TOKENS,
        "vLLM",
    )


def _tokenizer(source: ModelSource, settings: Settings) -> Any:
    tokenizer = checkpoint.load_tokenizer(source.checkpoint, source.revision)
    if path := settings.chat_template:
        try:
            tokenizer.chat_template = path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(
                f"SCORER_CHAT_TEMPLATE must name a Jinja file in UTF-8: {error}"
            ) from None
    return tokenizer


def _basis(source: ModelSource, weights: str | None, plain: Plain, settings: Settings) -> Basis:
    template, adapter = plain.tokenizer.template_digest, source.adapter_digest()
    return Basis(source.name, weights, adapter, template, PROMPT_FORMAT_VERSION, settings.readout)
