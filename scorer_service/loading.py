"""From settings to a model that is loaded and checked. Importing this loads torch."""

import logging
from collections.abc import Callable
from typing import NamedTuple

from scorer_service import vllm_source
from scorer_service.engine import checkpoint, local
from scorer_service.engine.contract import Engine
from scorer_service.engine.device import choose_device, choose_dtype
from scorer_service.errors import SetupError
from scorer_service.judging.budget import TokenLimits
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.evaluator import Evaluator, Temperatures
from scorer_service.judging.fits import Basis, Fits, Method
from scorer_service.judging.prompts import PromptBuilder
from scorer_service.judging.questions import Kind
from scorer_service.judging.readouts import Readout
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION
from scorer_service.model_source import ModelSource, find_source
from scorer_service.quality.fit_files import load_fits
from scorer_service.served_model import ServedModel
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)

DEFAULT_MODELS = {"cuda": "Qwen/Qwen3.5-4B", "cpu": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}


class _Backend(NamedTuple):
    source: ModelSource
    builder: PromptBuilder
    fingerprint: str | None  # None where the weights are on another server.
    engine_digest: str
    context_tokens: int | None
    queue_tokens: int
    description: str
    start: Callable[[], Engine]


def load_model(settings: Settings) -> ServedModel:
    backend = _remote(settings) if settings.engine == "vllm" else _local(settings)
    source, readout = backend.source, Readout(settings.readout)
    basis = Basis(
        source.name,
        backend.fingerprint,
        source.adapter_digest(),
        backend.builder.tokenizer.template_digest,
        PROMPT_FORMAT_VERSION,
        readout,
    )
    fits = load_fits(settings.fits, basis) if settings.fits else Fits()
    heads = [fit.name for fit in fits if fit.correction.method is Method.HEAD]
    if heads and settings.engine == "vllm":
        raise SetupError(
            f"the fit for {heads[0]!r} is a head, which needs hidden states that vLLM does not "
            "return. Use a local engine, or fit into a new folder with SCORER_ENGINE=vllm"
        )

    longest = settings.max_sequence_tokens
    limits = TokenLimits(
        min(backend.context_tokens or longest, longest), settings.max_request_tokens
    )
    aliases = dict.fromkeys([source.name, *settings.model_aliases])
    return ServedModel(
        source.model_id,
        tuple(alias for alias in aliases if alias != source.model_id),
        f"{source.model_id} on {backend.description}",
        Evaluator(backend.builder, backend.start(), limits, readout, _temperatures(settings), fits),
        basis,
        backend.engine_digest,
        backend.queue_tokens,
    )


def _local(settings: Settings) -> _Backend:
    device = choose_device(settings.device)
    dtype = choose_dtype(settings.dtype, device)
    source = find_source(settings, DEFAULT_MODELS[device.type])
    logger.info("loading %s", source.checkpoint)

    # The small files first, so that an unusable model is refused before its weights download.
    config = checkpoint.load_config(source.checkpoint, source.revision)
    tokenizer = checkpoint.load_tokenizer(source.checkpoint, source.revision)
    builder = PromptBuilder(ChatTokenizer(tokenizer))
    name = local.choose_engine(settings.engine, config)
    weights = checkpoint.load_weights(source.checkpoint, dtype, source.revision)
    fingerprint = checkpoint.fingerprint(weights)
    if source.adapter:
        from scorer_service.engine.adapter import merge_adapter

        weights = merge_adapter(weights, source.adapter)
    return _Backend(
        source,
        builder,
        fingerprint,
        checkpoint.full_digest(weights),
        getattr(config, "max_position_embeddings", None),
        local.default_queue_tokens(device, weights.num_parameters()),
        f"the {name} engine ({device}, {str(dtype).removeprefix('torch.')})",
        lambda: local.start_engine(
            name, weights, device, settings.batch_tokens, settings.cache_bytes
        ),
    )


def _remote(settings: Settings) -> _Backend:
    if settings.adapter:
        raise SetupError("SCORER_ADAPTER needs a local engine; give vLLM the merged weights")
    remote = vllm_source.find_remote_model(settings)
    source = find_source(settings, remote.checkpoint)
    tokenizer = checkpoint.load_tokenizer(source.checkpoint)
    builder = PromptBuilder(ChatTokenizer(tokenizer))
    vllm_source.check_tokens(settings, remote, tokenizer)
    return _Backend(
        source,
        builder,
        None,
        f"vLLM {remote.checkpoint}",
        remote.max_model_len - 1,  # vLLM needs room for the one token that it samples.
        local.MOST_QUEUE_TOKENS,
        "vLLM",
        lambda: vllm_source.engine_for(settings, remote.id),
    )


def _temperatures(settings: Settings) -> Temperatures:
    by_kind = {
        Kind.CHOICE: settings.choice_temperature,
        Kind.YES_NO: settings.noul_temperature,
        Kind.SCORE: settings.score_temperature,
    }
    return Temperatures(settings.temperature, {k: v for k, v in by_kind.items() if v is not None})
