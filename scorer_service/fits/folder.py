"""A folder of fits. `fits.json` lists each classifier's versions, and says which is live.

All other files are named after their contents and never change, so replacing the index is the one
step that takes effect.
"""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock
from pydantic import BaseModel, Field, model_validator

from scorer_service.atomic_file import replacing
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis, Correction, Figures, Fit, Method, Scope
from scorer_service.fits.format_1 import read_format_1
from scorer_service.fits.near_copies import NearCopies
from scorer_service.judging.questions import Kind, Question

FORMAT_VERSION = 2
INDEX_FILE = "fits.json"


class Classifier(BaseModel):
    versions: list[str]  # The file of each, from version 1.
    live: int

    @model_validator(mode="after")
    def _live_is_a_version(self) -> "Classifier":
        if not 1 <= self.live <= len(self.versions):
            raise ValueError(f"there is no version {self.live}")
        return self


class _Index(BaseModel):
    format_version: int = FORMAT_VERSION
    classifiers: dict[str, Classifier] = {}  # The oldest first.
    types: dict[Kind, str] = {}


class _Version(BaseModel):
    created: str
    question_id: str
    kind: Kind
    question: Question | None
    inputs: tuple[str, ...]
    method: Method
    temperature: float = Field(gt=0, allow_inf_nan=False)
    figures: Figures | None
    least_likeness: float | None
    basis: Basis
    tensors: str  # A file with any of bias, weights, scope and sketches.
    row_hashes: list[str]
    key_order: tuple[str, ...] | None = None
    least_shared: int | None = None


class Folder:
    def __init__(self, path: Path) -> None:
        """Reads the index, if there is one."""
        self.path, self._index = path, _Index()
        self._unwritten: dict[str, bytes] = {}
        with self._explained():
            if path.is_dir() and not (path / INDEX_FILE).exists():
                return
            stored = json.loads((path / INDEX_FILE).read_bytes())
            if (version := stored["format_version"]) == 1:
                for fit in read_format_1(stored, self._read):
                    self.add(replace(fit, name=free_name(fit.name, self.classifiers)), live=True)
            elif version == FORMAT_VERSION:
                self._index = _Index.model_validate(stored)
            else:
                raise ValueError(f"they have format {version}; ours is {FORMAT_VERSION}")

    @classmethod
    @contextlib.contextmanager
    def editing(cls, path: Path) -> Iterator["Folder"]:
        """The changes are saved, whole, if the block ends without an error."""
        with FileLock(path / ".lock"):
            yield (folder := cls(path))
            index = {INDEX_FILE: folder._index.model_dump_json(indent=1).encode()}
            for name, content in (folder._unwritten | index).items():
                with replacing(path / name) as draft:
                    draft.write_bytes(content)

    @property
    def classifiers(self) -> dict[str, Classifier]:
        return self._index.classifiers

    @property
    def types(self) -> dict[Kind, str]:
        return self._index.types

    def live_fits(self) -> list[Fit]:
        named = [self.load(c.versions[c.live - 1], n, c.live) for n, c in self.classifiers.items()]
        return named + [self.load(file, kind) for kind, file in self.types.items()]

    def load(self, file: str, name: str, version: int = 1) -> Fit:
        with self._explained():
            stored = _Version.model_validate_json(self._read(file))
            tensors = safetensors.numpy.load(self._read(stored.tensors))
        arrays = tensors.get("bias"), tensors.get("weights")
        least, shared = stored.least_likeness, stored.least_shared
        return Fit(
            name,
            stored.kind,
            stored.question,
            stored.inputs,
            Correction(stored.method, stored.temperature, *arrays),
            stored.basis,
            frozenset(stored.row_hashes),
            stored.question_id,
            stored.figures,
            None if least is None else Scope(tensors["scope"], least),
            version,
            stored.created,
            stored.key_order,
            None if shared is None else NearCopies(tensors["sketches"], shared),
        )

    def add(self, fit: Fit, live: bool) -> Fit:
        """Return it with its version. A first version is always live."""
        fitted, scope, copies = fit.correction, fit.scope, fit.near_copies
        arrays: dict[str, Any] = {"bias": fitted.bias, "weights": fitted.weights}
        arrays |= {"scope": scope and scope.vectors, "sketches": copies and copies.sketches}
        tensors = {k: np.ascontiguousarray(v) for k, v in arrays.items() if v is not None}
        version = _Version(
            **vars(fit) | {"row_hashes": sorted(fit.row_hashes)},
            method=fitted.method,
            temperature=fitted.temperature,
            least_likeness=scope.least_likeness if scope else None,
            least_shared=copies.least_shared if copies else None,
            tensors=self._keep("tensors-{}.safetensors", safetensors.numpy.save(tensors)),
        )
        file = self._keep("version-{}.json", version.model_dump_json(indent=1).encode())
        if not fit.question:
            self.types[fit.kind] = file
            return fit
        if fit.name in self.classifiers:
            self.classifiers[fit.name].versions.append(file)
        else:
            self.classifiers[fit.name] = Classifier(versions=[file], live=1)
        number = len(self.classifiers[fit.name].versions)
        if live:
            self.use(fit.name, number)
        return replace(fit, version=number)

    def use(self, name: str, version: int) -> None:
        self.classifiers[name].live = version

    def _keep(self, pattern: str, content: bytes) -> str:
        self._unwritten[name := pattern.format(_digest(content))] = content
        return name

    def _read(self, name: str) -> bytes:
        if not (named := re.fullmatch(r"\w+-([0-9a-f]{16})\.\w+", name)):
            raise ValueError(f"{name[:60]!r} is no file of fits")
        content = self._unwritten.get(name) or (self.path / name).read_bytes()
        if _digest(content) != named[1]:
            raise ValueError(f"{name} is damaged")
        return content

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SetupError(f"could not read the fits in {self.path}: {error}") from None


def free_name(name: str, taken: Container[str]) -> str:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(candidate for candidate in names if candidate not in taken)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
