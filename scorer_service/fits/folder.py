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
from scorer_service.engine.contract import TunedWeights
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis, Correction, Figures, Fit, Method, RowLengths, Scope
from scorer_service.fits.format_1 import read_format_1
from scorer_service.fits.near_copies import NearCopies
from scorer_service.judging.questions import Kind, Question

FORMAT_VERSION = 3
INDEX_FILE = "fits.json"
OWN_FILE = re.compile(r"version-[0-9a-f]{16}\.json|(tensors|encoder)-[0-9a-f]{16}\.safetensors")


class Classifier(BaseModel):
    """It stays when all of its versions are deleted, so that their numbers never return."""

    versions: list[str | None] = []  # The file of each, from version 1. None if it was deleted.
    live: int | None = None

    @property
    def files(self) -> dict[int, str]:
        return {number: file for number, file in enumerate(self.versions, 1) if file}

    def was_deleted(self, version: int) -> bool:
        return version <= len(self.versions) and version not in self.files

    @model_validator(mode="after")
    def _live_is_a_version(self) -> "Classifier":
        if self.live is not None and self.live not in self.files:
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
    labelled: tuple[int, ...] | None = None
    encoder: str | None = None  # The file of a fine-tuned encoder.
    model_labelled: int = 0
    lengths: RowLengths | None = None


class Folder:
    def __init__(self, path: Path, missing_ok: bool = False) -> None:
        """Reads the index, if there is one."""
        self.path, self._index = path, _Index()
        self._unwritten: dict[str, bytes] = {}
        self._has_deleted = False
        with self._explained():
            if not (path / INDEX_FILE).exists() and (
                path.is_dir() if path.exists() else missing_ok
            ):
                return
            stored = json.loads((path / INDEX_FILE).read_bytes())
            if (version := stored["format_version"]) == 1:
                for fit in read_format_1(stored, self._read):
                    self.add(replace(fit, name=free_name(fit.name, self.classifiers)), live=True)
            elif version in (2, FORMAT_VERSION):
                self._index = _Index.model_validate(stored | {"format_version": FORMAT_VERSION})
            else:
                raise ValueError(f"they have format {version}; ours is {FORMAT_VERSION}")
        self._rename_lookalikes()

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
            if folder._has_deleted:
                folder._remove_unnamed_files()

    def same_as(self, other: "Folder") -> bool:
        return self._index == other._index

    @property
    def classifiers(self) -> dict[str, Classifier]:
        return self._index.classifiers

    @property
    def types(self) -> dict[Kind, str]:
        return self._index.types

    def live_fits(self) -> list[Fit]:
        named = [self.version(name, c.live) for name, c in self.classifiers.items() if c.live]
        return named + [self.load(file, kind) for kind, file in self.types.items()]

    def version(self, name: str, number: int) -> Fit:
        return self.load(self.classifiers[name].files[number], name, number)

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
            stored.labelled,
            self._tuned(stored.encoder) if stored.encoder else None,
            stored.model_labelled,
            stored.lengths,
        )

    def _tuned(self, file: str) -> TunedWeights:
        """It is large, so it is read only when it is used."""

        def read() -> bytes:
            with self._explained():
                return self._read(file)

        return TunedWeights(file.removeprefix("encoder-").removesuffix(".safetensors"), read)

    def add(self, fit: Fit, live: bool) -> Fit:
        """Return it with its version."""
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
            encoder=self._keep("encoder-{}.safetensors", fit.tuned.read()) if fit.tuned else None,
            tensors=self._keep("tensors-{}.safetensors", safetensors.numpy.save(tensors)),
        )
        file = self._keep("version-{}.json", version.model_dump_json(indent=1).encode())
        if not fit.question:
            self.types[fit.kind] = file
            return fit
        classifier = self.classifiers.get(fit.name, Classifier())
        if not classifier.files:  # One that is made again is the youngest.
            self.classifiers.pop(fit.name, None)
            self.classifiers[fit.name] = classifier
        classifier.versions.append(file)
        if live:
            classifier.live = len(classifier.versions)
        return replace(fit, version=len(classifier.versions))

    def use(self, version: str) -> None:
        """Make NAME@VERSION live."""
        name, number = self._find(version)
        if tuned := self.version(name, number).tuned:  # Each refuses a damaged file.
            tuned.read()
        self.classifiers[name].live = number

    def delete(self, what: str) -> None:
        """A classifier, NAME@VERSION, or the temperature of a type."""
        if (whole := self.classifiers.get(what)) and whole.files:
            whole.versions, whole.live = [None] * len(whole.versions), None
        elif what in self.types:
            del self.types[Kind(what)]
        else:
            name, number = self._find(what)
            if number == self.classifiers[name].live:
                raise SetupError(
                    f"{what!r} is live. Make another version live with `scorer fits use`, or "
                    f"delete the whole classifier {name!r}"
                )
            self.classifiers[name].versions[number - 1] = None
        self._has_deleted = True

    def _find(self, version: str) -> tuple[str, int]:
        name, number = pinned(version) or ("", 0)
        if number not in self.classifiers.get(name, Classifier()).files:
            raise SetupError(f"there is no {version!r}; scorer fits list shows each NAME@VERSION")
        return name, number

    def _rename_lookalikes(self) -> None:
        """An older folder can hold a classifier "team@1", which would hide a version of "team"."""
        renamed: dict[str, Classifier] = {}
        for name, classifier in self.classifiers.items():
            if (parts := pinned(name)) and parts[0] in self.classifiers:
                renamed[free_name(unpinned(name), {*self.classifiers, *renamed})] = classifier
            else:
                renamed[name] = classifier
        self._index.classifiers = renamed

    def _remove_unnamed_files(self) -> None:
        files = {file for c in self.classifiers.values() for file in c.files.values()}
        files |= set(self.types.values())
        try:
            versions = [json.loads(self._read(file)) for file in files]
            files |= {version.get(key) for version in versions for key in ("tensors", "encoder")}
        except (OSError, ValueError):  # A damaged version may name any, and may be restored.
            files |= {path.name for path in self.path.glob("*.safetensors")}
        for path in self.path.iterdir():
            if OWN_FILE.fullmatch(path.name) and path.name not in files:
                path.unlink(missing_ok=True)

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


def pinned(name: str) -> tuple[str, int] | None:
    """The parts of NAME@VERSION."""
    found = re.fullmatch(r"(.*)@([0-9]{1,18})", name, re.DOTALL)
    return (found[1], int(found[2])) if found else None


def unpinned(name: str) -> str:
    """A name that cannot be taken for NAME@VERSION."""
    return "_".join(name.rsplit("@", 1)) if pinned(name) else name


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
