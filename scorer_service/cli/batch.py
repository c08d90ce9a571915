"""scorer batch"""

import contextlib
import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.api.answer_columns import (
    ERROR,
    REVIEW,
    ROW_FAULTS,
    cells_for,
    columns_for,
    near_misses,
    probability_column,
)
from scorer_service.api.asking import Asking
from scorer_service.api.rows.output import check_added, check_out
from scorer_service.api.rows.questions import load_questions
from scorer_service.api.session import Session
from scorer_service.atomic_file import replacing
from scorer_service.cli import options
from scorer_service.cli.batch_progress import SavedProgress
from scorer_service.cli.common import ModelOption, connected
from scorer_service.cli.terminal import print_lines, progress
from scorer_service.errors import ScorerError, SetupError
from scorer_service.formats.json_bodies import to_content
from scorer_service.intake.limits import MAX_REQUEST_BYTES
from scorer_service.settings import load_settings
from scorer_service.tables import writer
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import (
    PARQUET,
    ReadOptions,
    Row,
    Table,
    Unreadable,
    WholeFloat,
    is_blank,
    problem_of,
    state_of,
)
from scorer_service.v1 import scorer_pb2 as pb

TEXTS = "texts (the rows, or --column)"
FINGERPRINTS = "model weights or settings"


@options.reads_files
def batch(
    rows: Annotated[Path, typer.Argument(exists=True, help=options.ROWS_HELP)],
    out: Annotated[Path, typer.Option(help=options.OUT_HELP)],
    questions: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help=options.QUESTIONS_HELP)
    ] = None,
    classifier: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[@VERSION]", help="Ask this in place of --questions. Repeat it for more."
        ),
    ] = None,
    column: options.ColumnOption = None,
    review_below: Annotated[
        float | None, typer.Option(min=0, max=1, help="Flag rows with a confidence under this.")
    ] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column for each option's probability.")
    ] = False,
    model: ModelOption = None,
    keep_unverified: Annotated[
        bool,
        typer.Option("--keep-unverified", help="Resume with saved answers of an unknown model."),
    ] = False,
    keep_other_model: Annotated[
        bool,
        typer.Option(
            "--keep-other-model", help="Resume although the model or its settings differ."
        ),
    ] = False,
    *,
    reading: ReadOptions,
) -> None:
    """Answer the questions for every row of a file. Run it again to resume after a stop.

    Asks the server at SCORER_TARGET if that is set and --model is not; else loads the model.
    """
    check_out(out, rows)
    settings = load_settings(model=model)
    if bool(questions) == bool(classifier):
        raise SetupError("pass either --questions FILE or --classifier NAME")
    asked = load_questions(questions) if questions else classifier or []
    table = open_table(rows, reading, [column] if column else [])
    job = _Job(
        table,
        table.column(column) if column else None,
        messages := Asking(asked).questions,
        out,
        probabilities,
    )
    last = ({} if review_below is None else {REVIEW: bool}) | {ERROR: str}
    check_added(table, job.added | job.option_columns(table.titles) | last, out)
    total, digest = job.survey()
    print_lines(table.notes([] if column else table.titles))

    saved, finished, counts = SavedProgress(out), False, Counter[str]()
    try:
        if saved.identity(TEXTS) not in (None, digest) and job.had_digest(saved.identity(TEXTS)):
            saved.replace(TEXTS, digest)
        saved.require_same(TEXTS, digest)
        saved.require_same(
            "questions", json.dumps([asked, "--probabilities"] if probabilities else asked)
        )
        if saved.count() and not saved.identity(FINGERPRINTS):
            _admit_unverified(saved, keep_unverified)
        if any(saved.get(row.line) is None for row in table.rows()):
            with connected(settings, messages) as session:
                if keep_other_model:
                    saved.replace(FINGERPRINTS, _fingerprints(session.models().models))
                job.score(session, saved, total)
        if job.survey() != (total, digest):
            raise SetupError(f"{rows} changed during the run")
        job.added |= job.option_columns(saved.names())
        writer.check_width(out, len(table.copied_titles) + len(added := job.added | last))
        with replacing(out) as draft:
            writer.write_table(draft, job.results(saved, review_below, counts), table, added)
            check_out(out, rows)
        first_error, finished = saved.first(ERROR), not saved.count(worth_retrying=True)
    except BaseException:
        if saved.count():
            typer.echo(f"{saved.count()} of {total} rows are saved; run again to resume.", err=True)
        raise
    finally:
        saved.close(keep=not finished and saved.count() > 0)
    summary = f"{counts['labelled']} labelled, {counts['failed']} with an error"
    flagged = "" if review_below is None else f", {counts['flagged']} to review"
    print_lines([f"Wrote {total} rows to {out}: {summary}{flagged}.", *sorted(job.notes)])
    if first_error:
        print_lines(["The first error is on line {}: {}".format(*first_error)])
    if not finished:
        print_lines(
            [f"To try only the rows that the scorer failed on, delete {out} and run again."]
        )
    if not counts["labelled"]:
        raise typer.Exit(1)


def _admit_unverified(saved: SavedProgress, allowed: bool) -> None:
    doubt = (
        f"The {saved.count()} answers in {saved.path} cannot be verified: it does not say "
        "which weights and settings gave them."
    )
    if not allowed:
        raise SetupError(
            f"{doubt} Pass --keep-unverified to go on with them, or choose another --out"
        )
    print_lines([f"{doubt} They are kept."])


def _fingerprints(served: Sequence[pb.Model]) -> str:
    """Empty if the server reports none."""
    return " ".join(sorted({model.fingerprint for model in served}))


def _require_same_model(session: Session, saved: SavedProgress) -> str:
    served = session.models().models
    if not saved.identity(FINGERPRINTS):  # Any saved answers were admitted as unverified.
        # Progress from before fingerprints at least names its model.
        named = {name for name, *_ in json.loads(saved.identity("model settings") or "[]")}
        if saved.count() and named and named.isdisjoint(model.id for model in served):
            raise SetupError(
                f"{saved.path} holds answers of another model, {min(named)}. "
                "Serve that to resume, or choose another --out"
            )
        saved.forget(FINGERPRINTS)
    try:
        saved.require_same(FINGERPRINTS, fingerprints := _fingerprints(served))
    except SetupError as error:
        raise SetupError(f"{error}. To keep its answers even so, pass --keep-other-model") from None
    return fingerprints


def _as_digested(cell: object) -> object:
    """Progress files hold the digest, so how a cell enters it must never change."""
    if isinstance(cell, Unreadable):
        return None
    return float(cell) if isinstance(cell, WholeFloat) else cell


class _Job:
    def __init__(
        self,
        table: Table,
        column: str | None,
        questions: Sequence[pb.Question],
        out: Path,
        probabilities: bool,
    ) -> None:
        self._table = table
        self._column = column
        self._questions = questions
        self._out = out
        self._probabilities = probabilities
        self.added = columns_for(questions, probabilities)
        self.notes = set[str]()

    def option_columns(self, names: Iterable[str]) -> dict[str, type]:
        """Among these, the ones that could hold the probability of a classifier's option."""
        named = (q.id for q in self._questions if self._probabilities and q.HasField("classifier"))
        starts = tuple(probability_column(id_, "").casefold() for id_ in named)
        return {name: float for name in names if name.casefold().startswith(starts)}

    def survey(self) -> tuple[int, str]:
        """Read the whole file before any scoring. Return its number of rows, and their digest."""
        return self._survey(self._table.rows())

    def had_digest(self, digest: str | None) -> bool:
        """Whether version 0.2.0, which spelled some Parquet cells otherwise, gave this digest."""
        if self._table.path.is_file() and self._table.path.suffix.lower() in PARQUET:
            from scorer_service.tables.parquet import rows_as_stored  # Slow to import.

            with contextlib.suppress(SetupError):  # That version could not read it.
                return self._survey(rows_as_stored(self._table))[1] == digest
        return False

    def _survey(self, rows: Iterable[Row]) -> tuple[int, str]:
        count, digest = 0, hashlib.sha256()
        for count, row in enumerate(rows, 1):
            writer.check_row(self._out, count, row)
            cells = {key: _as_digested(cell) for key, cell in row.cells.items()}
            if not all(map(is_blank, cells.values())):
                digest.update(json.dumps([row.line, state_of(cells, self._column)]).encode())
        if not count:
            raise SetupError(f"{self._table.path} has no rows below its header")
        return count, digest.hexdigest()

    def score(self, session: Session, saved: SavedProgress, total: int) -> None:
        def work() -> Iterator[tuple[int, pb.EvaluateRequest]]:
            for line, cells, *_ in self._table.rows():
                if saved.get(line) is None:
                    request = self._request(cells)
                    if isinstance(request, str):
                        saved.add(line, {ERROR: request}, final=True)
                        advance(1)
                    else:
                        yield line, request

        fingerprints, fatal = _require_same_model(session, saved), list[ScorerError]()
        with progress(total, saved.count()) as advance:
            # After a fault of the whole run nothing more is sent. What is under way is paid for.
            for line, result in session.as_they_come(
                itertools.takewhile(lambda _: not fatal, work())
            ):
                if not isinstance(result, ScorerError):
                    saved.add(line, cells_for(result, self._probabilities), final=True)
                    self.notes |= near_misses(result)
                elif result.reason in ROW_FAULTS:
                    saved.add(line, {ERROR: str(result)}, ROW_FAULTS[result.reason])
                else:
                    fatal.append(result)
                advance(1)
        if fatal:
            raise fatal[0]
        if _fingerprints(session.models().models) != fingerprints:
            saved.forget(FINGERPRINTS)
            raise SetupError("the served model changed during the run")

    def _request(self, cells: writer.Cells) -> pb.EvaluateRequest | str:
        """Or why the row cannot be asked about."""
        if (state := state_of(cells, self._column)) is None:
            blank = "the text is blank, or a spreadsheet's error value"
            return problem_of(cells, self._column) or blank
        request = pb.EvaluateRequest(state=to_content(state), questions=self._questions)
        if request.ByteSize() > MAX_REQUEST_BYTES:
            return f"the text is over {MAX_REQUEST_BYTES} bytes"
        return request

    def results(
        self, saved: SavedProgress, review_below: float | None, counts: Counter[str]
    ) -> Iterator[tuple[Row, writer.Cells]]:
        for row in self._table.rows():
            result = saved.get(row.line) or {}
            added = {name: result.get(name) for name in self.added}
            counts["failed" if ERROR in result else "labelled"] += 1
            if review_below is not None:
                confidences = (result[f"{question.id}_confidence"] for question in self._questions)
                doubted = any(result.get(f"{q.id}_{REVIEW}") for q in self._questions)
                added[REVIEW] = flag = ERROR in result or doubted or min(confidences) < review_below
                counts["flagged"] += flag
            yield row, {**added, ERROR: result.get(ERROR)}
