"""scorer fits"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from scorer_service.cli.common import command
from scorer_service.cli.terminal import print_lines, print_table
from scorer_service.errors import SetupError
from scorer_service.fits.folder import Folder
from scorer_service.settings import load_settings

app = typer.Typer(
    help="List the classifiers in SCORER_FITS, and choose their live versions. "
    "A running server sees a change within two seconds.",
    no_args_is_help=True,
)


def _path() -> Path:
    if not (path := load_settings().fits) or not path.is_dir():
        raise SetupError("set SCORER_FITS to the folder that scorer fit wrote")
    return path


@app.command("list")
@command
def list_fits(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show every version, with its held-out figures."""
    folder = Folder(_path())
    versions = []
    for name, classifier in sorted(folder.classifiers.items()):
        for number, file in enumerate(classifier.versions, 1):
            try:
                versions.append((folder.load(file, name, number), number == classifier.live))
            except SetupError as error:
                typer.echo(f"{name!r} version {number} is left out: {error}", err=True)
    if as_json:
        entries = [
            {"name": fit.name, "version": fit.version, "live": live, "created": fit.created or None}
            | {"method": fit.correction.method, "inputs": fit.inputs, "rows": len(fit.row_hashes)}
            | {"figures": fit.figures and asdict(fit.figures), "model": fit.basis.model}
            for fit, live in versions
        ]
        typer.echo(json.dumps(entries, indent=2))
        return
    rows = (
        [
            str(fit),
            "live" if live else "",
            fit.method_in_words,
            str(len(fit.row_hashes)),
            f"{fit.figures.accuracy:.3f}" if fit.figures else "-",
            "-" if fit.threshold is None else f"{fit.threshold:.3f}",
        ]
        for fit, live in versions
    )
    print_table(["version", "", "method", "rows", "accuracy", "threshold"], rows)
    print_lines(f"Every other {kind} question gets a fitted temperature." for kind in folder.types)


@app.command()
@command
def use(version: Annotated[str, typer.Argument(metavar="NAME@VERSION")]) -> None:
    """Make a version the live one, to roll back or forward."""
    name, _, number = version.rpartition("@")
    with Folder.editing(_path()) as folder:
        files = folder.classifiers[name].versions if name in folder.classifiers else []
        if number not in map(str, range(1, len(files) + 1)):
            raise SetupError(f"there is no {version!r}; scorer fits list shows each NAME@VERSION")
        folder.load(files[int(number) - 1], name)  # Refuses one that is damaged.
        folder.use(name, int(number))
    print_lines([f"{version} is live."])
