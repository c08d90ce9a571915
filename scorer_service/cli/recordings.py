"""scorer recordings"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.access.keys import all_keys
from scorer_service.access.operator_store import opened_store
from scorer_service.access.recordings import Recording, find
from scorer_service.api.rows.output import check_new
from scorer_service.api.rows.recorded import as_json, needed_review, write_to_correct
from scorer_service.cli.common import command
from scorer_service.cli.options import OUT_HELP
from scorer_service.cli.terminal import print_lines
from scorer_service.errors import SetupError

app = typer.Typer(
    help="Read the requests of recorded keys. Turn recording on with: scorer keys record NAME",
    no_args_is_help=True,
)


@app.command()
@command
def show(request_id: Annotated[str, typer.Argument(help="A response's X-Request-Id.")]) -> None:
    """Print the request with this id, and its answers."""
    with opened_store(writes=False) as connection:
        found = list(find(connection, request_id=request_id))
    if not found:
        raise SetupError(
            "no recording has that id; is its key recorded, and is it under 30 days old?"
        )
    for recording in found:
        typer.echo(json.dumps(as_json(recording), ensure_ascii=False, indent=2).encode())


@app.command()
@command
def export(
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Only this key's.")] = None,
    needs_review: Annotated[
        bool, typer.Option("--needs-review", help="Only those that a classifier flagged.")
    ] = False,
    out: Annotated[
        Path | None, typer.Option(help=f"Write a table of answers to correct. {OUT_HELP}")
    ] = None,
) -> None:
    """Print JSON Lines for eval and fit, oldest first. Fill in `expected` to label a row."""
    with opened_store(writes=False) as connection:
        if key is not None and key not in {stored.name for stored in all_keys(connection)}:
            raise SetupError(f"no key is named {key!r}; see scorer keys list")

        def chosen() -> Iterator[Recording]:
            return (r for r in find(connection, key) if not needs_review or needed_review(r))

        if out:
            check_new(out)
            wrote = f"Wrote {write_to_correct(out, chosen)} rows to {out}."
            print_lines([wrote, "Correct the ID_answer columns; then use scorer fit --corrected"])
        else:
            for recording in chosen():
                typer.echo(json.dumps(as_json(recording), ensure_ascii=False).encode())
