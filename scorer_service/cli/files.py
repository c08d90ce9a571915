"""What the verbs that read users' files share."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.errors import ScorerError, SetupError
from scorer_service.formats import system_one
from scorer_service.formats.json_bodies import Json, parse_json
from scorer_service.judging.questions import Request
from scorer_service.rpc.requests import read_request
from scorer_service.spelling import folded
from scorer_service.tables import writer
from scorer_service.tables.table import ReadOptions, Table
from scorer_service.v1 import scorer_pb2 as pb

ColumnOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The column with the text.", show_default="the whole row"),
]
EncodingOption = Annotated[str, typer.Option(help="A text file's encoding, such as cp1252.")]
DelimiterOption = Annotated[
    str | None, typer.Option(help="What separates cells.", show_default="as in the header")
]
SheetOption = Annotated[str | None, typer.Option(help="The sheet, if a workbook has several.")]
HeaderLineOption = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="The header's line, if a title is above it.")
]
NoHeaderOption = Annotated[
    bool, typer.Option("--no-header", help="The first line is a row; columns go by number.")
]
SkipRowsOption = Annotated[
    int, typer.Option(min=0, metavar="N", help="Rows under the header to leave out.")
]
QuotesOption = Annotated[
    bool | None, typer.Option("--quotes/--no-quotes", help="Whether quotes enclose cells.")
]
ROWS_HELP = "CSV, TSV, xlsx, JSON Lines, a JSON array, or a Parquet file or folder."
OUT_HELP = "A new .csv, .tsv, .xlsx, .parquet or .jsonl file."
QUESTIONS_HELP = (
    'JSON such as {"team": {"type": "choice", "instructions": "Which team?", "criteria": '
    '{"billing": null, "sales": null}}}. The type noul asks yes or no; score lists its levels.'
)


def read_options(
    encoding: str,
    delimiter: str | None,
    sheet: str | None,
    header_line: int | None,
    quotes: bool | None,
    no_header: bool = False,
    skip_rows: int = 0,
) -> ReadOptions:
    delimiter = "\t" if delimiter in ("\\t", "tab") else delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise SetupError("--delimiter takes one character, or the word tab")
    if no_header and header_line:
        raise SetupError("pass --no-header or --header-line, not both")
    try:
        "a".encode(encoding)
    except (LookupError, UnicodeError):
        raise SetupError(f"--encoding {encoding} is not a known encoding") from None
    return ReadOptions(encoding, delimiter, sheet, header_line, quotes, no_header, skip_rows)


def load_questions(path: Path) -> Json:
    """A System One `questions` map, checked as a request would be."""
    try:
        questions = parse_json(path.read_bytes())
    except ScorerError as refusal:
        raise SetupError(f"{path}: {str(refusal).replace('the body', 'the file')}") from None
    if isinstance(inner := questions.get("questions"), dict) and "type" not in inner:
        questions = inner  # A whole request was given.
    checked_request("", questions, where=str(path))
    return questions


def to_request(state: object, questions: object) -> pb.EvaluateRequest:
    """For whichever model is served. Raises ScorerError."""
    request = system_one.to_rpc({"model": "any", "state": state, "questions": questions})
    request.ClearField("model")
    return request


def checked_request(
    state: object, questions: object, where: str
) -> tuple[pb.EvaluateRequest, Request]:
    try:
        message = to_request(state, questions)
        return message, read_request(message)
    except ScorerError as refusal:
        raise SetupError(f"{where}: {refusal}") from None


def check_out(out: Path, rows: Path) -> None:
    if out.exists() and out.samefile(rows):
        raise SetupError(f"--out {out} is the input; choose another name")
    if out.resolve().is_relative_to(rows.resolve()):
        raise SetupError(f"--out {out} would become a part of the input; choose another folder")
    if os.path.lexists(out):
        raise SetupError(f"{out} exists already; choose another --out, or delete it")
    if out.suffix.lower() not in writer.SUFFIXES or not out.parent.is_dir():
        raise SetupError(f"--out must end in {', '.join(writer.SUFFIXES)}, in a folder that exists")


def check_added(table: Table, added: Collection[str], out: Path) -> None:
    if taken := set(map(folded, added)) & set(map(folded, table.copied_titles)):
        raise SetupError(
            f"{table.path} has a column {min(taken)!r}, which the output adds; rename it"
        )
    writer.check_width(out, len(table.copied_titles) + len(added))
