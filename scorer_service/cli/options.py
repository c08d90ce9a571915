"""The options that the verbs which read users' files share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from scorer_service.tables.table import ReadOptions

ColumnOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column with the text.", show_default="the whole row"),
]
ROWS_HELP = "CSV, TSV, xlsx, JSON Lines, a JSON array, or a Parquet file or folder."
OUT_HELP = "A new .csv, .tsv, .xlsx, .parquet or .jsonl file."
QUESTIONS_HELP = (
    'JSON such as {"team": {"type": "choice", "instructions": "Which team?", "criteria": '
    '{"billing": null, "sales": null}}}. The type noul asks yes or no; score lists its levels.'
)
DATA_HELP = "JSON Lines of state, questions and expected; or tables, with --questions."
QuestionsOption = Annotated[
    Path | None,
    typer.Option(
        exists=True,
        dir_okay=False,
        help=f"{QUESTIONS_HELP} A question's labels are in the column with its id.",
    ),
]
PrecisionOption = Annotated[
    float, typer.Option(min=0, max=1, help="The precision to find a confidence threshold for.")
]
FirstLevelOption = Annotated[
    int | None,
    typer.Option(
        min=0,
        max=1,
        metavar="0|1",
        help="The number that labels give a scale's lowest level.",
        show_default="as the labels show",
    ),
]

CorrectedOption = Annotated[
    bool,
    typer.Option(
        "--corrected",
        help="The ID_answer columns from batch or sample have been checked: take them for labels.",
    ),
]
WholeRowOption = Annotated[
    bool,
    typer.Option(
        "--whole-row", help="With --corrected: all the other columns together are the text."
    ),
]
RecallOption = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="For yes or no: the share of true yeses to catch or flag."),
]
WithinOption = Annotated[
    int, typer.Option(min=0, metavar="N", help="For a scale: so many levels off counts as right.")
]
ScanOption = Annotated[
    bool, typer.Option("--scan", help="Read each text in overlapping parts, however long it is.")
]
PartTokensOption = Annotated[
    int | None, typer.Option(metavar="N", help="With --scan: the most tokens of text in one part.")
]


def reads_files(verb: Callable[..., None]) -> Callable[..., None]:
    """Turns the verb's last parameter, `*, reading: ReadOptions`, into the options below."""
    added = inspect.signature(_read_options).parameters

    @functools.wraps(verb)
    def run(**given: Any) -> None:
        reading = _read_options(**{name: given.pop(name) for name in added})
        verb(**given, reading=reading.checked())

    parameters = [*list(inspect.signature(verb).parameters.values())[:-1], *added.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _read_options(
    *,
    encoding: Annotated[
        str, typer.Option(help="A text file's encoding, such as cp1252.")
    ] = "utf-8",
    delimiter: Annotated[
        str | None, typer.Option(help="What separates cells.", show_default="as in the header")
    ] = None,
    sheet: Annotated[str | None, typer.Option(help="The sheet, if a workbook has several.")] = None,
    header_line: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="The header's line, if a title is above it."),
    ] = None,
    quotes: Annotated[
        bool | None, typer.Option("--quotes/--no-quotes", help="Whether quotes enclose cells.")
    ] = None,
    no_header: Annotated[
        bool, typer.Option("--no-header", help="The first line is a row; columns go by number.")
    ] = False,
    skip_rows: Annotated[
        int, typer.Option(min=0, metavar="N", help="Rows under the header to leave out.")
    ] = 0,
) -> ReadOptions:
    return ReadOptions(encoding, delimiter, sheet, header_line, quotes, no_header, skip_rows)
