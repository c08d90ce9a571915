"""Writes a batch's file: the input's rows, each with its saved result."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from scorer_service.api.answer_columns import (
    ERROR,
    REVIEW,
    columns_for,
    probability_column,
    spans_in_row,
)
from scorer_service.api.rows.output import check_added, check_out
from scorer_service.api.workflows.batch_progress import SavedProgress
from scorer_service.api.workflows.batch_rows import BatchRows
from scorer_service.atomic_file import replacing
from scorer_service.tables import writer
from scorer_service.tables.table import Row


class BatchOutput:
    def __init__(
        self, rows: BatchRows, probabilities: bool, review_below: float | None, by: bool
    ) -> None:
        """Refuses an input that has a column which the output adds."""
        self._rows = rows
        self._probabilities = probabilities
        self._review_below = review_below
        self._by = by
        self.labelled = self.failed = self.flagged = 0
        check_added(rows.table, self._columns(rows.table.titles), rows.out)

    def write(self, saved: SavedProgress) -> None:
        table, out, columns = self._rows.table, self._rows.out, self._columns(saved.names())
        writer.check_width(out, len(table.copied_titles) + len(columns))
        with replacing(out) as draft:
            writer.write_table(draft, self._results(saved, columns), table, columns)
            check_out(out, table.path)  # Something else may have written it meanwhile.

    def _columns(self, names: Iterable[str]) -> dict[str, type]:
        """With those of `names` that could hold the probability of a classifier's option."""
        questions = self._rows.questions
        named = (q.id for q in questions if self._probabilities and q.HasField("classifier"))
        starts = tuple(probability_column(id_, "").casefold() for id_ in named)
        columns = columns_for(questions, self._probabilities, self._by, self._rows.scanning.scan)
        columns |= {name: float for name in names if name.casefold().startswith(starts)}
        if self._review_below is not None:
            columns[REVIEW] = bool
        return columns | {ERROR: str}

    def _results(
        self, saved: SavedProgress, columns: Iterable[str]
    ) -> Iterator[tuple[Row, writer.Cells]]:
        rows, as_written = self._rows, partial(writer.offset_as_written, self._rows.out)
        for row in rows.table.rows():
            result = saved.get(row.line) or {}
            result |= spans_in_row(result, rows.questions, row.cells, rows.column, as_written)
            if self._review_below is not None:
                result[REVIEW] = self._needs_review(result, self._review_below)
                self.flagged += result[REVIEW]
            self.failed += ERROR in result
            self.labelled += ERROR not in result
            yield row, {name: result.get(name) for name in columns}

    def _needs_review(self, result: Mapping[str, Any], below: float) -> bool:
        return ERROR in result or any(
            result.get(f"{question.id}_{REVIEW}") or result[f"{question.id}_confidence"] < below
            for question in self._rows.questions
        )
