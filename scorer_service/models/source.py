"""Which weights to load and what to call them, from the settings and any contract files."""

import contextlib
import hashlib
import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError
from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from scorer_service.errors import SetupError
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION
from scorer_service.settings import Settings

CONTRACT_FILE = "scorer_contract.json"
PROMPT_FILE = "decision_config.json"
NECRO_FILES = ("necro_adapter.json", "necro_model.json")
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
TOKENIZER_FILE = "tokenizer.json"


class Contract(BaseModel):
    """Lies beside an adapter or beside merged weights."""

    model_config = ConfigDict(extra="forbid")

    model_id: str | None = None
    base_checkpoint: str | None = None
    revision: str | None = None
    prompt_format: int = PROMPT_FORMAT_VERSION


class _NecroRecord(BaseModel):
    """It says what the weights are, but not the prompt that they were trained on."""

    model_id: str | None = None
    base_checkpoint: str | None = Field(None, alias="checkpoint")
    revision: str | None = None
    recommended_temperatures: dict[str, PositiveFloat] | None = None


Record = Contract | _NecroRecord
R = TypeVar("R", bound=BaseModel)


@dataclass(frozen=True)
class ModelSource:
    checkpoint: str  # A Hugging Face id or a folder.
    model_id: str
    revision: str | None = None
    adapter: Path | None = None
    trained: bool = False  # An adapter or a contract says that it was trained on our prompt.
    folders: tuple[Path, ...] = ()  # With the JSON files of the adapter, then of the checkpoint.
    temperatures: dict[str, float] | None = None  # By type, for a prompt file.

    @property
    def name(self) -> str:
        return _name(self.checkpoint)

    def adapter_digest(self) -> str | None:
        if self.adapter is None:
            return None
        content = b"".join((self.adapter / name).read_bytes() for name in ADAPTER_FILES)
        return hashlib.sha256(content).hexdigest()[:16]

    def adds_tokens_to(self, tokenizer: Any) -> bool:
        """Whether the adapter comes with a tokenizer that has tokens which this one lacks."""
        if self.adapter is None or not (path := self.adapter / TOKENIZER_FILE).exists():
            return False
        added = {token["content"] for token in read_json(path).get("added_tokens", [])}
        return not added <= tokenizer.get_vocab().keys()


def find_source(settings: Settings, default_checkpoint: str) -> ModelSource:
    if not settings.adapter:
        checkpoint = settings.model or default_checkpoint
        folder = _model_folder(checkpoint, settings.revision)
        found = _read_record(folder, settings)
        model_id = settings.model_id or (found and found.model_id) or _name(checkpoint)
        return ModelSource(
            checkpoint,
            model_id,
            settings.revision,
            None,
            bool(found),
            (folder,),
            _temperatures(found),
        )

    adapter = _adapter_folder(settings.adapter)
    contract = _read_record(adapter, settings) or Contract()
    peft = read_json(adapter / ADAPTER_FILES[0])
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
    folder = _model_folder(checkpoint, revision)
    if (merged := _read_record(folder, settings)) and merged.base_checkpoint:
        raise SetupError(f"{checkpoint} holds merged weights; an adapter cannot go on top of them")
    model_id = settings.model_id or contract.model_id or _name(settings.adapter)
    return ModelSource(
        checkpoint, model_id, revision, adapter, True, (adapter, folder), _temperatures(contract)
    )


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
        files = [*ADAPTER_FILES, "*.json"]
        with contextlib.suppress(OSError, ValueError):  # Only added tokens need the chat template.
            return Path(snapshot_download(source, allow_patterns=[*files, "*.jinja"]))
        return Path(snapshot_download(source, allow_patterns=files))
    except (OSError, ValueError) as error:
        raise SetupError(
            f"SCORER_ADAPTER={source} is no folder and did not download: {error}"
        ) from error


def _model_folder(checkpoint: str, revision: str | None) -> Path:
    folder = Path(checkpoint) if Path(checkpoint).is_dir() else _json_files(checkpoint, revision)
    # transformers would attach it unasked, in a way that only the reference engine heeds.
    if (folder / ADAPTER_FILES[0]).exists():
        raise SetupError(
            f"{checkpoint} holds an adapter. Name it with SCORER_ADAPTER, apart from the weights"
        )
    return folder


def _json_files(checkpoint: str, revision: str | None) -> Path:
    """Without a network, the cache may lack any but those that say which prompt to use."""
    download = partial(snapshot_download, checkpoint, revision=revision)
    with disable_progress_bars():
        with contextlib.suppress(OSError, ValueError):
            return Path(download(allow_patterns="*.json"))
        try:
            return Path(download(allow_patterns=[PROMPT_FILE, CONTRACT_FILE, *NECRO_FILES]))
        except IncompleteSnapshotError as error:
            raise SetupError(f"cannot tell which prompt {checkpoint} needs: {error}") from None
        except (OSError, ValueError):
            return Path(checkpoint)  # Loading the model explains a failed download.


def _read_record(folder: Path, settings: Settings) -> Record | None:
    """A contract overrides what a record of Necro's says."""
    path = folder / CONTRACT_FILE
    contract = _validated(Contract, path) if path.exists() else None
    if contract and contract.prompt_format != PROMPT_FORMAT_VERSION:
        raise SetupError(
            f"{path} names prompt format {contract.prompt_format}; ours is {PROMPT_FORMAT_VERSION}"
        )
    if not (necro := next(filter(Path.exists, (folder / name for name in NECRO_FILES)), None)):
        return contract
    if not settings.prompt and not (folder / PROMPT_FILE).exists():
        raise SetupError(
            f"{necro} says that these weights were trained on Necro's prompt, not ours. "
            "Describe that prompt in a file, and name it with SCORER_PROMPT"
        )
    overrides = contract and contract.model_dump(exclude_defaults=True)
    return _validated(_NecroRecord, necro).model_copy(update=overrides or {})


def _validated(kind: type[R], path: Path) -> R:
    try:
        return kind.model_validate(read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(f"{path}: {problem['loc'][0]}: {problem['msg']}") from None


def _temperatures(record: Record | None) -> dict[str, float] | None:
    return record.recommended_temperatures if isinstance(record, _NecroRecord) else None


def read_json(path: Path, expected: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"could not read {path}: {error}") from None
    if not isinstance(content, expected):
        raise SetupError(f"{path} must hold a JSON object")
    return content
