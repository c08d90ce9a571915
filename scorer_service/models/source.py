"""Which weights to load and what to call them, from the settings and any contract files."""

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import BaseModel, ConfigDict, ValidationError

from scorer_service.errors import SetupError
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION
from scorer_service.settings import Settings

CONTRACT_FILE = "scorer_contract.json"
NECRO_FILES = ("necro_adapter.json", "necro_model.json")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class Contract(BaseModel):
    """Lies beside an adapter or beside merged weights."""

    model_config = ConfigDict(extra="forbid")

    model_id: str | None = None
    base_checkpoint: str | None = None
    revision: str | None = None
    prompt_format: int = PROMPT_FORMAT_VERSION


@dataclass(frozen=True)
class ModelSource:
    checkpoint: str  # A Hugging Face id or a folder.
    model_id: str
    revision: str | None = None
    adapter: Path | None = None
    trained: bool = False  # An adapter or a contract says that it was trained on our prompt.

    @property
    def name(self) -> str:
        return _name(self.checkpoint)

    def adapter_digest(self) -> str | None:
        if self.adapter is None:
            return None
        content = b"".join((self.adapter / name).read_bytes() for name in ADAPTER_FILES)
        return hashlib.sha256(content).hexdigest()[:16]


def find_source(settings: Settings, default_checkpoint: str) -> ModelSource:
    if not settings.adapter:
        checkpoint = settings.model or default_checkpoint
        found = _model_contract(checkpoint, settings.revision)
        model_id = settings.model_id or (found and found.model_id) or _name(checkpoint)
        return ModelSource(checkpoint, model_id, settings.revision, trained=found is not None)

    adapter = _adapter_folder(settings.adapter)
    contract = _read_contract(adapter) or Contract()
    peft = _read_json(adapter / ADAPTER_FILES[0])
    base = contract.base_checkpoint or str(peft.get("base_model_name_or_path") or "")
    if not base:
        raise SetupError(f"the adapter names no base; give base_checkpoint in its {CONTRACT_FILE}")
    checkpoint = settings.model or base
    if not same_checkpoint(base, checkpoint):
        raise SetupError(
            f"the adapter was trained on {base}, but the model is {checkpoint}. If that is a copy, "
            f"name it as base_checkpoint in the adapter's {CONTRACT_FILE}"
        )
    revision = contract.revision or str(peft.get("revision") or "") or settings.revision
    if settings.revision not in (None, revision):
        raise SetupError(
            f"the adapter was trained on revision {revision}, but SCORER_REVISION is "
            f"{settings.revision}"
        )
    if (merged := _model_contract(checkpoint, revision)) and merged.base_checkpoint:
        raise SetupError(f"{checkpoint} holds merged weights; an adapter cannot go on top of them")
    model_id = settings.model_id or contract.model_id or _name(settings.adapter)
    return ModelSource(checkpoint, model_id, revision, adapter, trained=True)


def _name(source: str) -> str:
    return Path(source).resolve().name if Path(source).is_dir() else source


def same_checkpoint(base: str, checkpoint: str) -> bool:
    """Two ids must be equal. Paths differ between machines, so there the last part decides."""
    if Path(checkpoint).is_dir() or base.startswith(("/", ".")):
        base, checkpoint = Path(_name(base)).name, Path(_name(checkpoint)).name
    return base.casefold() == checkpoint.casefold()


def _adapter_folder(source: str) -> Path:
    if Path(source).is_dir():
        return Path(source)
    try:
        files = [*ADAPTER_FILES, *NECRO_FILES, CONTRACT_FILE]
        return Path(snapshot_download(source, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise SetupError(
            f"SCORER_ADAPTER={source} is no folder and did not download: {error}"
        ) from error


def _model_contract(checkpoint: str, revision: str | None) -> Contract | None:
    folder = Path(checkpoint)
    if not folder.is_dir():
        # Loading the model explains a failed download.
        with contextlib.suppress(OSError, ValueError), disable_progress_bars():
            files = ["config.json", ADAPTER_FILES[0], *NECRO_FILES, CONTRACT_FILE]
            folder = Path(snapshot_download(checkpoint, revision=revision, allow_patterns=files))
    # transformers would attach it unasked, in a way that only the reference engine heeds.
    if (folder / ADAPTER_FILES[0]).exists():
        raise SetupError(
            f"{checkpoint} holds an adapter. Name it with SCORER_ADAPTER, apart from the weights"
        )
    return _read_contract(folder)


def _read_contract(folder: Path) -> Contract | None:
    for name in NECRO_FILES:
        if (folder / name).exists():
            raise SetupError(
                f"{folder / name} says that these weights were trained on Necro's prompt, not ours"
            )
    path = folder / CONTRACT_FILE
    if not path.exists():
        return None
    try:
        contract = Contract.model_validate(_read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{path}: {problem['loc'][0]}: {problem['msg']}") from None
    if contract.prompt_format != PROMPT_FORMAT_VERSION:
        raise SetupError(
            f"{path} names prompt format {contract.prompt_format}; ours is {PROMPT_FORMAT_VERSION}"
        )
    return contract


def _read_json(path: Path) -> dict[str, object]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"could not read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content
