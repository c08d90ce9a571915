"""A folder of fits: fits.json, and the safetensors file that it names."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import safetensors.numpy
from filelock import FileLock
from pydantic import BaseModel, Field

from scorer_service.atomic_file import replacing
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis, Correction, Fit, Fits, Method
from scorer_service.judging.ordering import canonical, places_in
from scorer_service.judging.questions import Kind, Question

FORMAT_VERSION = 2
INDEX_FILE = "fits.json"


class _Entry(BaseModel):
    name: str
    kind: Kind
    question: Question | None
    method: Method
    temperature: float = Field(gt=0, allow_inf_nan=False)
    row_hashes: list[str]


class _Index(BaseModel):
    format_version: int
    basis: Basis
    tensors: str = Field(pattern=r"^tensors-\w+\.safetensors$")  # Has N.bias, N.weights for fit N.
    fits: list[_Entry]


def load_fits(folder: Path, served: Basis) -> Fits:
    try:
        stored = json.loads((folder / INDEX_FILE).read_bytes())
        if (version := stored["format_version"]) not in range(1, FORMAT_VERSION + 1):
            raise SetupError(
                f"the fits in {folder} have format {version}; ours is {FORMAT_VERSION}"
            )
        index = _Index.model_validate(stored)
        content = (folder / index.tensors).read_bytes()
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(f"could not read the fits in {folder}: {error}") from None
    if index.tensors != _tensors_name(content):
        raise SetupError(f"{folder / index.tensors} is damaged; run scorer fit again")
    if mismatch := index.basis.mismatch(served):
        raise SetupError(f"the fits in {folder} were made with {mismatch}; fit into a new folder")

    tensors = safetensors.numpy.load(content)
    by_question, by_kind = {}, {}
    for number, entry in enumerate(index.fits):
        arrays = tensors.get(f"{number}.bias"), tensors.get(f"{number}.weights")
        correction = Correction(entry.method, entry.temperature, *arrays)
        hashes = frozenset(entry.row_hashes)
        readout = "head" if entry.method is Method.HEAD else index.basis.readout
        fit = Fit(entry.name, correction, hashes, entry.question, readout)
        if index.format_version == 1:
            fit = _from_format_1(fit)
        if entry.question:
            by_question[canonical(entry.question)] = fit
        else:
            by_kind[entry.kind] = fit
    return Fits(by_question, by_kind)


def _from_format_1(fit: Fit) -> Fit:
    """Its prompts quoted no line, and `balanced` showed the options in the order of code points."""
    if fit.question is None:
        return fit
    correction, shown = fit.correction, fit.question
    if fit.readout == "balanced":
        shown = canonical(fit.question)
        if correction.bias is not None:
            bias = correction.bias[places_in(fit.question, shown)]
            correction = replace(correction, bias=bias)
    return replace(fit, correction=correction, question=replace(shown, verbatim=True))


def stored_fits(folder: Path, basis: Basis) -> Fits:
    """Like load_fits, but a folder without fits is fine."""
    return load_fits(folder, basis) if (folder / INDEX_FILE).exists() else Fits()


def add_fits(folder: Path, basis: Basis, new: Fits, dropped: Collection[Question] = ()) -> None:
    """Fits of other questions stay. Replacing the index is the one step that takes effect."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        old = stored_fits(folder, basis)
        kept = {q: fit for q, fit in old.by_question.items() if q not in dropped}
        kinds = [(q.kind, fit) for q, fit in {**kept, **new.by_question}.items()]
        entries, tensors = [], {}
        for number, (kind, fit) in enumerate([*kinds, *{**old.by_kind, **new.by_kind}.items()]):
            correction = fit.correction
            entries.append(
                _Entry(
                    name=fit.name,
                    kind=kind,
                    question=fit.question,
                    method=correction.method,
                    temperature=correction.temperature,
                    row_hashes=sorted(fit.row_hashes),
                )
            )
            for name, array in (("bias", correction.bias), ("weights", correction.weights)):
                if array is not None:
                    tensors[f"{number}.{name}"] = np.ascontiguousarray(array)

        content = safetensors.numpy.save(tensors)
        name = _tensors_name(content)
        index = _Index(format_version=FORMAT_VERSION, basis=basis, tensors=name, fits=entries)
        with replacing(folder / name) as draft:
            draft.write_bytes(content)
        with replacing(folder / INDEX_FILE) as draft:
            draft.write_text(index.model_dump_json(indent=1), "utf-8")
        for path in folder.glob(f"tensors-{'[0-9a-f]' * 16}.safetensors"):
            if path.name != name:
                path.unlink()


def _tensors_name(content: bytes) -> str:
    return f"tensors-{hashlib.sha256(content).hexdigest()[:16]}.safetensors"
