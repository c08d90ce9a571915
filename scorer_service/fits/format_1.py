"""Reads a folder of fits in format 1: one index, one file of tensors, and no versions."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import safetensors.numpy
from pydantic import BaseModel, Field

from scorer_service.fits.fit import Basis, Correction, Fit, Method
from scorer_service.judging.ordering import canonical, places_in
from scorer_service.judging.questions import Kind, Question


class _Entry(BaseModel):
    name: str
    kind: Kind
    question: Question | None
    method: Method
    temperature: float = Field(gt=0, allow_inf_nan=False)
    row_hashes: frozenset[str]


class _Index(BaseModel):
    basis: Basis
    tensors: str  # Has N.bias and N.weights for fit N.
    fits: list[_Entry]


def read_format_1(stored: Any, read_file: Callable[[str], bytes]) -> Iterator[Fit]:
    index, readout = _Index.model_validate(stored), stored["basis"]["readout"]
    tensors = safetensors.numpy.load(read_file(index.tensors))
    for number, entry in enumerate(index.fits):
        bias, weights = tensors.get(f"{number}.bias"), tensors.get(f"{number}.weights")
        inputs = ("head" if entry.method is Method.HEAD else readout,)
        if shown := entry.question:
            if inputs == ("balanced",):  # It showed the options in the order of code points.
                bias = None if bias is None else bias[places_in(shown, canonical(shown))]
                shown = canonical(shown)
            shown = replace(shown, verbatim=True)
        correction = Correction(entry.method, entry.temperature, bias, weights)
        name, hashes = entry.name, entry.row_hashes
        yield Fit(name, entry.kind, shown, inputs, correction, index.basis, hashes, name)
