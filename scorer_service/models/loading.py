"""From settings to a model that is loaded and checked."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from scorer_service.engine.contract import Engine
from scorer_service.engine.device_thread import DeviceThread
from scorer_service.engine.scheduler import Scheduler
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis, Fit
from scorer_service.judging.catalogue import ENCODER_READOUTS, ModelTraits, Readouts
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.encoder import Encoder
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION
from scorer_service.models import checkpoint, hardware, remote
from scorer_service.models.encoder import load_encoder
from scorer_service.models.host_limits import follow_cpu_limit
from scorer_service.models.loaded import MOST_QUEUE_TOKENS, LoadedModel, basis_of, tokenizer_of
from scorer_service.models.local import load_local
from scorer_service.models.prompt_file import load_template
from scorer_service.models.source import ModelSource, find_source
from scorer_service.settings import Settings


def load(settings: Settings, live: Sequence[Fit] = (), fitting: bool = False) -> LoadedModel:
    follow_cpu_limit()
    loaded = _remote(settings) if settings.engine == "vllm" else load_local(settings, live, fitting)
    own, traits = loaded.readouts.own, loaded.readouts.traits
    only_letters = settings.readout == "auto" and traits.trained
    for_readout = isinstance(own, Plain) and settings.readout in ENCODER_READOUTS
    # Any version that is added to a folder of fits reads the encoder, if only for its scope.
    wanted = settings.fits or (for_readout and not only_letters)
    if wanted and settings.encoder.lower() != "none":
        thread = loaded.engine.thread if isinstance(loaded.engine, Scheduler) else None
        device = hardware.choose_device(settings.device if thread else "cpu")
        encoder = _encoder(settings, device, thread)
        basis = replace(loaded.basis, encoder=settings.encoder, encoder_digest=encoder.digest)
        loaded = loaded._replace(readouts=Readouts(own, traits, encoder), basis=basis)
    hardware.return_spare_memory()
    hardware.dismiss_openmp_threads()
    return loaded


def load_encoder_alone(settings: Settings) -> LoadedModel:
    if settings.encoder.lower() == "none":
        raise SetupError("the classifiers that need no language model need a SCORER_ENCODER")
    if settings.has_language_model and (settings.model or settings.adapter):
        _check_small_files(settings)
    follow_cpu_limit()
    hardware.tune_host_memory()
    device = hardware.choose_device(settings.device)
    encoder = _encoder(settings, device, None)
    hardware.return_spare_memory()
    hardware.dismiss_openmp_threads()
    name = Path(settings.encoder).name if Path(settings.encoder).is_dir() else settings.encoder
    return LoadedModel(
        ModelSource(settings.encoder, settings.model_id or name),
        Readouts(None, ModelTraits(context_tokens=settings.max_sequence_tokens), encoder),
        encoder.engine,
        Basis("none", None, None, "", PROMPT_FORMAT_VERSION, settings.encoder, encoder.digest),
        encoder.digest,
        MOST_QUEUE_TOKENS,
        f"{device}, with no language model",
    )


def dismiss_threads(engine: Engine) -> None:
    """Of an engine that will be idle. They would slow any other."""
    if isinstance(engine, Scheduler):
        engine.thread.run_soon(hardware.dismiss_openmp_threads)


def _encoder(settings: Settings, device: torch.device, thread: DeviceThread | None) -> Encoder:
    caches, most = settings.cache_bytes != 0, settings.tuned_bytes
    return load_encoder(settings.encoder, device, thread, caches, settings.dtype, most)


def _check_small_files(settings: Settings) -> None:
    """So that a wrong setting does not go unnoticed until a question needs the model."""
    source = find_source(settings, "")
    config = checkpoint.load_config(source.checkpoint, source.revision)
    if settings.prompt or settings.chat_template:
        load_template(source, settings, tokenizer_of(source, settings), config)


def _remote(settings: Settings) -> LoadedModel:
    if settings.adapter:
        raise SetupError("SCORER_ADAPTER needs a local engine; give vLLM the merged weights")
    if settings.dtype == "int8":
        raise SetupError("SCORER_DTYPE=int8 needs a local engine; vLLM sets its own precision")
    served = remote.find_remote_model(settings)
    source = find_source(settings, served.checkpoint)
    tokenizer = tokenizer_of(source, settings)
    remote.check_tokens(settings, served, tokenizer)
    engine = remote.engine_for(settings, served.id)
    config = parameters = None
    with contextlib.suppress(SetupError):  # The folder may hold a tokenizer alone.
        config = checkpoint.load_config(source.checkpoint, source.revision)
        parameters = checkpoint.count_parameters(config)
    own = load_template(source, settings, tokenizer, config) or Plain(ChatTokenizer(tokenizer))
    # vLLM needs room for the one token that it samples.
    longest = min(served.max_model_len - 1, settings.max_sequence_tokens)
    return LoadedModel(
        source,
        Readouts(own, ModelTraits(engine.layers, parameters, longest, source.trained)),
        engine,
        basis_of(source, None, own),
        f"vLLM {served.checkpoint}",
        MOST_QUEUE_TOKENS,
        "vLLM",
    )
