"""Labels a pandas or polars frame."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import narwhals as nw
from tqdm import tqdm

from scorer_service.api.answer_columns import ERROR, ROW_FAULTS, cells_for, columns_for, near_misses
from scorer_service.api.asking import Asking, warn
from scorer_service.client.patience import Outcome
from scorer_service.errors import Reason, ScorerError, SetupError
from scorer_service.tables.table import plain_cell, state_of
from scorer_service.v1 import scorer_pb2 as pb

TYPES: dict[type, Any] = {str: nw.String, float: nw.Float64, int: nw.Int64, bool: nw.Boolean}
PANDAS_NULLABLE = {int: "Int64", bool: "boolean"}  # Its usual types for these cannot be empty.


class Labelling:
    """Send its requests, add their outcomes in order, and take the result."""

    def __init__(self, frame: Any, asking: Asking, column: str | None, progress: bool) -> None:
        try:
            self._rows = rows = nw.from_native(frame, eager_only=True)
        except nw.exceptions.DuplicateError:
            raise SetupError("each of the frame's columns needs a name of its own") from None
        except TypeError:
            kind = type(frame).__name__
            raise SetupError(f"label takes a pandas or polars DataFrame, not a {kind}") from None
        self._added = columns_for(asking.questions) | {ERROR: str}
        if column is not None and column not in rows.columns:
            raise SetupError(f"the frame has no column {column!r}; it has {rows.columns}")
        if taken := self._added.keys() & set(rows.columns):
            name = min(taken)
            raise SetupError(f"the frame has a column {name!r}, which labelling adds; rename it")
        self._asking, self._read = asking, rows.columns if column is None else [column]
        self._found: dict[str, list[object]] = {name: [] for name in self._added}
        self._has_answer = False
        self._near_misses = set[str]()
        self._fatal: ScorerError | None = None
        self._bar = tqdm(total=len(rows), disable=not progress)

    def requests(self) -> Iterator[pb.EvaluateRequest | ScorerError]:
        series = [self._rows.get_column(name) for name in self._read]
        for values in zip(*(zip(s, s.is_null(), strict=True) for s in series), strict=True):
            if self._fatal:
                return
            cells = (None if is_null else plain_cell(value) for value, is_null in values)
            state = state_of(dict(zip(map(str, self._read), cells, strict=True)), None)
            blank = ScorerError(Reason.INVALID_REQUEST, "the text is blank")
            yield blank if state is None else self._asking.request_or_error(state)

    def add(self, future: Future[Outcome]) -> None:
        try:
            outcome = future.result()
        except ScorerError as error:  # The whole stream's.
            outcome, self._fatal = error, self._fatal or error
        else:
            if isinstance(outcome, ScorerError):
                outcome = self._asking.located(outcome)
                self._fatal = self._fatal or (None if self._costs_one_row(outcome) else outcome)
        if isinstance(outcome, ScorerError):
            cells: dict[str, object] = {ERROR: str(outcome)}
        else:
            cells, self._has_answer = cells_for(outcome), True
            self._near_misses |= near_misses(outcome)
        for name, values in self._found.items():
            values.append(cells.get(name))
        self._bar.update()

    def result(self) -> Any:
        """An error that ended the run is raised, and carries the answers that were paid for."""
        self._bar.close()
        for name, values in self._found.items():
            values += ["not sent" if name == ERROR else None] * (len(self._rows) - len(values))
        labelled = self._rows.with_columns(*map(self._series, self._added)).to_native()
        if self._fatal:
            self._fatal.labelled = labelled
            raise self._fatal
        warn(self._near_misses)
        return labelled

    def _costs_one_row(self, error: ScorerError) -> bool:
        in_questions = error.problems[0].path[:1] == ("questions",)
        malformed = error.reason == Reason.INVALID_REQUEST and in_questions and not self._has_answer
        return error.reason in ROW_FAULTS and not malformed

    def _series(self, name: str) -> Any:
        backend, kind, values = self._rows.implementation, self._added[name], self._found[name]
        if backend.is_pandas_like() and kind in PANDAS_NULLABLE:
            pandas = backend.to_native_namespace()
            series = pandas.Series(values, dtype=PANDAS_NULLABLE[kind], name=name)
            return nw.from_native(series, series_only=True)
        return nw.new_series(name, values, TYPES[kind], backend=backend)
