"""Answers questions for every row of a file, in a run that resumes after a stop."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from scorer_service.api.answer_columns import ERROR
from scorer_service.api.asking import Asking, Questions
from scorer_service.api.rows.output import check_out
from scorer_service.api.scanning import Scanning
from scorer_service.api.session import Session
from scorer_service.api.sessions import Asked, connected
from scorer_service.api.workflows import batch_resume
from scorer_service.api.workflows.agreement_report import AgreementReport, check_agreement
from scorer_service.api.workflows.batch_answering import PendingRows
from scorer_service.api.workflows.batch_output import BatchOutput
from scorer_service.api.workflows.batch_progress import SavedProgress
from scorer_service.api.workflows.batch_rows import BatchRows
from scorer_service.errors import SetupError
from scorer_service.quality.progress import Advance
from scorer_service.settings import Settings
from scorer_service.tables.reader import open_table
from scorer_service.tables.table import ReadOptions

# From the number of all rows and of those done, to a function that counts more as done.
ProgressBar = Callable[[int, int], contextlib.AbstractContextManager[Advance]]
Connect = Callable[[Settings, Asked], contextlib.AbstractContextManager[Session]]


@dataclass(frozen=True)
class BatchJob:
    rows: Path
    out: Path
    questions: Questions
    reading: ReadOptions
    column: str | None = None
    review_below: float | None = None
    probabilities: bool = False
    keep_unverified: bool = False
    keep_other_model: bool = False
    agreement: float | None = None
    scanning: Scanning = field(default_factory=Scanning)


@dataclass(frozen=True)
class BatchSummary:
    out: Path
    labelled: int
    failed: int
    flagged: int | None
    notes: list[str]
    first_error: tuple[int, str] | None
    worth_retrying: bool
    agreement: AgreementReport | None

    def lines(self) -> Iterator[str]:
        flagged = "" if self.flagged is None else f", {self.flagged} to review"
        counts = f"{self.labelled} labelled, {self.failed} with an error{flagged}"
        yield f"Wrote {self.labelled + self.failed} rows to {self.out}: {counts}."
        if self.agreement:
            yield from self.agreement.lines()
        yield from self.notes
        if self.first_error:
            yield "The first error is on line {}: {}".format(*self.first_error)
        if self.worth_retrying:
            yield (
                f"To try only the rows that the scorer failed on, delete {self.out} and run again."
            )


def label_file(
    job: BatchJob,
    settings: Settings,
    show_notes: Callable[[Iterable[str]], None],
    progress: ProgressBar,
    connect: Connect = connected,
) -> BatchSummary:
    """Whatever it raises has a note on the rows that are saved, if any are."""
    check_agreement(job.agreement)
    if job.agreement:
        job.scanning.refuse_agreement()
    check_out(job.out, job.rows)
    table = open_table(job.rows, job.reading, [job.column] if job.column else [])
    column = table.column(job.column) if job.column else None
    rows = BatchRows(table, column, Asking(job.questions).questions, job.out, job.scanning)
    output = BatchOutput(rows, job.probabilities, job.review_below, by=bool(job.agreement))
    survey = rows.survey()
    show_notes(table.notes([] if job.column else table.titles))

    saved, finished, notes = SavedProgress(job.out), False, set[str]()
    try:
        batch_resume.require_same_texts(saved, rows, survey.digest)
        batch_resume.require_same_questions(
            saved, job.questions, job.probabilities, job.agreement, job.scanning
        )
        show_notes(batch_resume.admit_unverified(saved, job.keep_unverified))
        ledger = saved.ledger() if job.agreement else None
        if any(saved.get(row.line) is None for row in table.rows()):
            with (
                connect(settings, rows.questions) as session,
                batch_resume.same_model(session, saved, job.keep_other_model),
                progress(survey.rows, saved.count()) as advance,
            ):
                pending = PendingRows(session, rows, saved, job.probabilities, advance)
                if job.agreement and ledger:
                    from scorer_service.api.workflows.agreement import AgreementRun  # Slow.

                    given = job.agreement, rows.questions, session, settings, ledger, pending
                    AgreementRun(*given, job.out.parent, show_notes).answer()
                else:
                    pending.answer_with_model()
                notes = pending.notes
        if rows.survey() != survey:
            raise SetupError(f"{job.rows} changed during the run")
        output.write(saved)
        report = ledger.report() if ledger else None
        first_error, finished = saved.first(ERROR), not saved.count(worth_retrying=True)
    except BaseException as error:
        if saved.count():
            error.add_note(f"{saved.count()} of {survey.rows} rows are saved; run again to resume.")
        raise
    finally:
        saved.close(keep=not finished and saved.count() > 0)
    flagged = None if job.review_below is None else output.flagged
    return BatchSummary(
        job.out,
        output.labelled,
        output.failed,
        flagged,
        sorted(notes),
        first_error,
        not finished,
        report,
    )
