"""What a first start in int8 keeps on disk: its verdict, and all that makes the next one quick."""

import contextlib
import functools
import importlib.metadata
import json
import logging
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from huggingface_hub import constants
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from scorer_service.atomic_file import replacing
from scorer_service.engine.contract import TokenIds
from scorer_service.models import checkpoint, int8_kernel
from scorer_service.models.source import ModelSource

logger = logging.getLogger(__name__)

FORMAT = 2  # Raise it when the same weights would be quantised differently.
PACKAGES = "scorer-service", "torch", "transformers"


class Verdict(BaseModel):
    model: str  # A digest of the files and the prompt that it is about.
    drift: float


class Manifest(BaseModel):
    made_with: str
    digests: list[str]  # Of the weights in 16 bits, which a later start never reads.
    mlp_trials: list[bool]
    groups: list[list[str]]  # The layers' names. Each group's file is named after its first.
    checksums: dict[str, str]


class Damaged(Exception):
    pass


class Int8Store:
    def __init__(self, source: ModelSource, dtype: torch.dtype, opening: TokenIds) -> None:
        files = checkpoint.weight_files(source.checkpoint, source.revision)
        places = [str(path.absolute()) for path in (*files, source.adapter) if path]
        # Beside the downloaded models. One folder for each, so that stale files are overwritten.
        self.folder = Path(constants.HF_ASSETS_CACHE, "scorer-service", _digest(places, str(dtype)))
        stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, files)]
        config = checkpoint.load_config(source.checkpoint, source.revision).to_dict()
        config |= {"transformers_version": ""}
        self._model = _digest(stamps, config, source.adapter_digest(), opening)
        self._checksums: dict[str, str] = {}
        self._writable = True

    @functools.cached_property
    def _made_with(self) -> str:
        versions = list(map(importlib.metadata.version, PACKAGES))
        return _digest(self._model, FORMAT, versions, int8_kernel.exact_levels())

    def drift(self) -> float | None:
        """It outlasts an upgrade, so that none changes a server's precision."""
        try:
            verdict = Verdict.model_validate_json((self.folder / "verdict.json").read_bytes())
        except (OSError, ValueError):
            return None
        return verdict.drift if verdict.model == self._model else None

    def manifest(self) -> Manifest | None:
        try:
            checksum, content = (self.folder / "manifest").read_text().split("\n", 1)
            manifest = Manifest.model_validate_json(content)
        except (OSError, ValueError):
            return None
        self._checksums = manifest.checksums
        return (
            manifest
            if (checksum, manifest.made_with) == (_digest(content), self._made_with)
            else None
        )

    def read(self, name: str) -> dict[str, Tensor]:
        """The tensors map their file, so copy what is kept."""
        try:
            tensors = load_file(self.folder / f"{name}.safetensors")
        except (OSError, SafetensorError) as error:
            raise Damaged(name) from error
        if _checksum(tensors) != self._checksums.get(name):
            raise Damaged(name)
        return tensors

    def write(self, name: str, tensors: Mapping[str, Tensor]) -> None:
        self._checksums[name] = _checksum(tensors)
        self._save(f"{name}.safetensors", tensors)

    def write_drift(self, drift: float) -> None:
        self._save("verdict.json", Verdict(model=self._model, drift=drift).model_dump_json())

    def write_manifest(
        self, digests: list[str], mlp_trials: list[bool], groups: list[list[str]]
    ) -> None:
        content = Manifest(
            made_with=self._made_with,
            digests=digests,
            mlp_trials=mlp_trials,
            groups=groups,
            checksums=self._checksums,
        ).model_dump_json()
        self._save("manifest", f"{_digest(content)}\n{content}")

    def discard_tensors(self) -> None:
        for path in self.folder.glob("*.safetensors") if self._writable else ():
            path.unlink(missing_ok=True)

    def _save(self, name: str, content: str | Mapping[str, Tensor]) -> None:
        if not self._writable:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with replacing(self.folder / name) as draft:
                if isinstance(content, str):
                    draft.write_text(content)
                else:
                    save_file(dict(content), draft)
        except (OSError, SafetensorError) as error:
            logger.warning("every start will be as slow as this one: %s", error)
            with contextlib.suppress(OSError):
                self.discard_tensors()  # They may be what filled the disk.
            self._writable = False


def _digest(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
