"""scorer eval"""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.atomic_file import replacing
from scorer_service.cli import files, labelled
from scorer_service.cli.common import ModelOption
from scorer_service.cli.connection import Connection, connect
from scorer_service.cli.labelled import LabelledRow
from scorer_service.cli.terminal import print_lines, print_table, progress
from scorer_service.errors import ScorerError, SetupError
from scorer_service.judging.answers import Answer
from scorer_service.quality.examples import report_groups
from scorer_service.rpc.responses import read_answer
from scorer_service.settings import load_settings
from scorer_service.v1 import scorer_pb2 as pb


def evaluate(
    data: labelled.DataArgument,
    questions: labelled.QuestionsOption = None,
    column: files.ColumnOption = None,
    first_level: labelled.FirstLevelOption = None,
    precision: labelled.PrecisionOption = 0.9,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    html: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Also write a report with plots here.")
    ] = None,
    model: ModelOption = None,
    encoding: files.EncodingOption = "utf-8",
    delimiter: files.DelimiterOption = None,
    sheet: files.SheetOption = None,
    header_line: files.HeaderLineOption = None,
    quotes: files.QuotesOption = None,
    no_header: files.NoHeaderOption = False,
    skip_rows: files.SkipRowsOption = 0,
) -> None:
    """Measure answers against your labels, and find a threshold.

    Asks the server at SCORER_TARGET if that is set and --model is not; else loads the model.
    """
    from scorer_service.quality.metrics import Outcome, measure
    from scorer_service.quality.report import HTML_MARK, Report, figures, findings, to_html

    if html and (html.suffix.lower() not in (".html", ".htm") or not html.parent.is_dir()):
        raise SetupError("--html takes a name that ends in .html, in a folder that exists")
    if html and html.exists() and HTML_MARK.encode() not in html.read_bytes():
        raise SetupError(f"{html} exists and is not an earlier report; choose another name")
    options = files.read_options(
        encoding, delimiter, sheet, header_line, quotes, no_header, skip_rows
    )
    rows, notes = labelled.read_labelled(data, questions, column, options, first_level)
    model_id, answers = asyncio.run(_ask(connect(load_settings(model=model)), rows, data))

    examples = [example for row in rows for example in row.examples]
    unseen: dict[tuple[int, str], Answer] = {
        (example.line, example.name): read_answer(answer)
        for example, answer in zip(examples, answers, strict=True)
        if not answer.seen_in_fit
    }
    if not unseen:
        raise SetupError(f"every row of {data} was used to make the fits; evaluate on other rows")
    if left_out := len(examples) - len(unseen):
        notes.append(f"Left out {left_out} answers whose rows were used to make the fits.")
    groups = report_groups([e for e in examples if (e.line, e.name) in unseen])
    measured = {
        title: measure([Outcome(e, unseen[e.line, e.name]) for e in group], precision)
        for title, group in groups.items()
    }
    report = Report(
        model=model_id, questions=measured, left_out_as_training_rows=left_out, notes=notes
    )

    if as_json:
        typer.echo(report.model_dump_json(indent=2).encode())
    else:
        for title, metrics in measured.items():
            print_table([title, model_id], figures(metrics).items())
            print_lines([*findings(metrics), ""])
        print_lines(notes)
    if html:
        with replacing(html) as draft:
            draft.write_text(to_html(report), "utf-8")


async def _ask(
    connecting: AbstractAsyncContextManager[Connection], rows: list[LabelledRow], data: Path
) -> tuple[str, list[pb.Answer]]:
    model_id, answers = "", dict[int, Sequence[pb.Answer]]()
    async with connecting as connection:
        with progress(len(rows)) as advance:
            async for index, result in connection.stream(enumerate(row.request for row in rows)):
                if isinstance(result, ScorerError):
                    raise SetupError(f"{data}: line {rows[index].examples[0].line}: {result}")
                model_id = result.model
                answers[index] = result.answers
                advance(1)
    return model_id, [answer for index in sorted(answers) for answer in answers[index]]
