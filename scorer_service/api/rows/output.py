"""Checks an output file's name and columns before the work begins."""

import os
from collections.abc import Collection
from pathlib import Path

from scorer_service.errors import SetupError
from scorer_service.spelling import folded
from scorer_service.tables import writer
from scorer_service.tables.table import Table


def check_out(out: Path, rows: Path) -> None:
    if out.exists() and out.samefile(rows):
        raise SetupError(f"--out {out} is the input; choose another name")
    if out.resolve().is_relative_to(rows.resolve()):
        raise SetupError(f"--out {out} would become a part of the input; choose another folder")
    check_new(out)


def check_new(out: Path) -> None:
    if os.path.lexists(out):
        raise SetupError(f"{out} exists already; choose another --out, or delete it")
    if out.suffix.lower() not in writer.SUFFIXES or not out.parent.is_dir():
        raise SetupError(f"--out must end in {', '.join(writer.SUFFIXES)}, in a folder that exists")


def check_added(table: Table, added: Collection[str], out: Path | None = None) -> None:
    if taken := set(map(folded, added)) & set(map(folded, table.copied_titles)):
        raise SetupError(
            f"{table.path} has a column {min(taken)!r}, which the output adds; rename it"
        )
    if out:
        writer.check_width(out, len(table.copied_titles) + len(added))
