"""Loads a sentence encoder, in the layout of sentence-transformers or of transformers alone."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from tokenizers import Tokenizer
from transformers import AutoModel, AutoTokenizer
from transformers.utils.logging import set_tqdm_hook

from scorer_service.engine.device_thread import DeviceThread
from scorer_service.engine.encoder import EncoderRunner
from scorer_service.engine.encoder_tuning import EncoderTuner
from scorer_service.engine.job import Job
from scorer_service.engine.scheduler import Scheduler, run_alone
from scorer_service.errors import SetupError
from scorer_service.judging.encoder import Encoder, Preparation, vector_of
from scorer_service.judging.reading import Results
from scorer_service.models.checkpoint import fingerprint
from scorer_service.models.encoder_speed_up import speed_up_encoder
from scorer_service.models.tuned_encoders import TunedEncoders, without_weights

FILES = ["*.json", "model.safetensors", "vocab.txt", "*.model"]
BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768}
CACHED_VECTORS = 8192
MOST_TOKENS = 512
UNRELATED = [
    "Stir the sauce until it thickens.",
    "Our goalkeeper has hurt his wrist.",
    "When does the next ferry leave?",
    "Interest rates rose again.",
    "A poem about the moon",
    "The printer driver will not install.",
]


def load_encoder(
    name: str,
    device: torch.device,
    thread: DeviceThread | None,
    caches: bool,
    dtype: str = "float32",
    tuned_bytes: int = 0,
) -> Encoder:
    """Any `dtype` but float32 means bfloat16, where that is faster and keeps the vectors."""
    try:
        with disable_progress_bars():
            is_folder = Path(name).is_dir()
            folder = Path(name if is_folder else snapshot_download(name, allow_patterns=FILES))
        return _load(folder, device, thread, caches, dtype, tuned_bytes)
    except Exception as error:  # No user's text is involved, and any cause has the same way out.
        raise SetupError(
            f"could not load the encoder {name}: {' '.join(str(error).split())[:300]}\n"
            "SCORER_ENCODER takes a Hugging Face id or a folder; SCORER_ENCODER=none does without."
        ) from error


def _load(
    folder: Path,
    device: torch.device,
    thread: DeviceThread | None,
    caches: bool,
    dtype: str,
    tuned_bytes: int,
) -> Encoder:
    def described(file: str) -> Any:
        return json.loads((folder / file).read_bytes()) if (folder / file).exists() else {}

    if any(module["type"].endswith("Dense") for module in described("modules.json")):
        raise ValueError("it has a dense layer after its pooling")
    pooling, layout = described("1_Pooling/config.json"), described("sentence_bert_config.json")
    modes = {name for name, used in pooling.items() if used is True}
    modes = {name.removeprefix("pooling_mode_") for name in modes - {"include_prompt"}}
    modes = modes or {pooling.get("pooling_mode", "mean")}
    if len(modes) > 1 or not (mode := modes.pop()).startswith(("mean", "cls")):
        raise ValueError("it pools neither by the mean nor by the first token")
    source = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    longest = layout.get("max_seq_length") or source.model_max_length
    prefix = _default_prompt(described("config_sentence_transformers.json"))
    pools_prefix = not prefix or bool(pooling.get("include_prompt", True))
    preparation = Preparation(prefix, pools_prefix, bool(layout.get("do_lower_case")))
    pattern = without_weights(model := _weights(folder, device))
    longest = min(longest, MOST_TOKENS)
    digest = f"{fingerprint(model)} {mode.partition('_')[0]} {longest}"
    texts = [*UNRELATED, " ".join(UNRELATED * 16)]
    samples = list(map(tuple, source(texts, truncation=True, max_length=longest).input_ids))
    model, run_pass = speed_up_encoder(model, samples, mode.startswith("cls"), dtype != "float32")

    models = TunedEncoders(model, pattern, tuned_bytes)
    runner = EncoderRunner(models.model_for, run_pass, CACHED_VECTORS if caches else 0)
    engine = Scheduler(runner, BATCH_TOKENS[device.type], thread)

    def to_tune() -> Any:
        plain = _weights(folder, device)
        plain.config._attn_implementation = model.config._attn_implementation
        return plain

    tuner = EncoderTuner(to_tune, run_pass, engine.thread, model.dtype == torch.bfloat16)

    def encoder_with(preparation: Preparation, digest: str) -> Encoder:
        tokenizer = Tokenizer.from_str(source.backend_tokenizer.to_str())
        encoder = Encoder(tokenizer, engine, longest, mode.startswith("cls"), digest, preparation)
        encoder.tuner = tuner
        encoder.unrelated = _cosine_of_unrelated(encoder, runner)
        return encoder

    unprepared = encoder_with(Preparation(), digest)
    if preparation == Preparation():
        return unprepared
    encoder = encoder_with(preparation, f"{digest} {json.dumps(preparation)}")
    encoder.unprepared = unprepared
    return encoder


def _weights(folder: Path, device: torch.device) -> Any:
    options: Any = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
    with _without_bar():
        loaded: Any = AutoModel.from_pretrained(folder, output_loading_info=True, **options)
    if missing := [key for key in loaded[1]["missing_keys"] if not key.startswith("pooler")]:
        raise ValueError(f"it lacks the weight {missing[0]}")
    model = loaded[0].requires_grad_(False).to(device)
    model.pooler = None
    return model


@contextlib.contextmanager
def _without_bar() -> Iterator[None]:
    """It takes an instant, and its bar would break into those of `fit`."""
    previous = set_tqdm_hook(lambda bar, given, named: bar(*given, **named | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)


def _default_prompt(config: Any) -> str:
    prompts = {"query": "", "document": ""} | (config.get("prompts") or {})
    if (name := config.get("default_prompt_name")) is not None and name not in prompts:
        raise ValueError(f"its default prompt {name!r} is not among its prompts")
    return prompts.get(name) or ""


def _cosine_of_unrelated(encoder: Encoder, runner: EncoderRunner) -> float:
    """Encoders differ in the range of their cosines: some never go below 0.7."""
    prompts = [windows[0] for windows in encoder.windows_of_each(UNRELATED)]
    results = Results(zip(prompts, run_alone(runner, Job(prompts, ""), 10**6), strict=True))
    vectors = np.array([vector_of([prompt], results) for prompt in prompts])
    return float((vectors @ vectors.T)[np.triu_indices(len(vectors), 1)].mean())
