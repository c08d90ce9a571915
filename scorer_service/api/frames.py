"""Labels a pandas or polars frame."""

from collections.abc import Iterator
from typing import Any, TypeVar

import narwhals as nw
from tqdm import tqdm

from scorer_service.api.answer_columns import ERROR, ROW_FAULTS, cells_for, columns_for
from scorer_service.api.asking import Asking
from scorer_service.api.session import Session
from scorer_service.errors import Reason, ScorerError, SetupError
from scorer_service.tables.table import plain_cell, state_of
from scorer_service.v1 import scorer_pb2 as pb

Frame = TypeVar("Frame")


def label(
    session: Session, frame: Frame, asking: Asking, column: str | None, progress: bool
) -> Frame:
    native: Any = frame
    rows, added = (
        nw.from_native(native, eager_only=True),
        columns_for(asking.questions) | {ERROR: str},
    )
    if column is not None and column not in rows.columns:
        raise SetupError(f"the frame has no column {column!r}; it has {rows.columns}")
    if taken := added.keys() & set(rows.columns):
        raise SetupError(f"the frame has a column {min(taken)!r}, which labelling adds; rename it")

    def requests() -> Iterator[pb.EvaluateRequest | ScorerError]:
        read = rows.columns if column is None else [column]
        series = [rows.get_column(name) for name in read]
        for values in zip(*(zip(s, s.is_null(), strict=True) for s in series), strict=True):
            cells = (None if is_null else plain_cell(value) for value, is_null in values)
            state = state_of(dict(zip(map(str, read), cells, strict=True)), None)
            blank = ScorerError(Reason.INVALID_REQUEST, "the text is blank")
            yield blank if state is None else asking.request_or_error(state)

    found: dict[str, list[object]] = {name: [] for name in added}
    for outcome in tqdm(session.in_order(requests()), total=len(rows), disable=not progress):
        if isinstance(outcome, ScorerError) and outcome.reason not in ROW_FAULTS:
            raise outcome
        cells = (
            {ERROR: str(outcome)} if isinstance(outcome, ScorerError) else cells_for(outcome, added)
        )
        for name, values in found.items():
            values.append(cells.get(name))
    types: Any = {
        str: nw.String,
        float: nw.Float64,
    }  # pandas' own types for the rest cannot be empty.
    backend = rows.implementation
    series = (
        nw.new_series(n, found[n], types.get(kind), backend=backend) for n, kind in added.items()
    )
    labelled: Frame = rows.with_columns(*series).to_native()
    return labelled
