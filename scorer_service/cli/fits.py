"""scorer fits"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from scorer_service.cli.common import command
from scorer_service.cli.terminal import print_lines, print_table
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Fit
from scorer_service.fits.folder import Folder
from scorer_service.settings import load_settings

app = typer.Typer(
    help="List the classifiers in SCORER_FITS, choose their live versions, and delete. "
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
        for number in classifier.files:
            try:
                versions.append((folder.version(name, number), number == classifier.live))
            except SetupError as error:
                typer.echo(f"{name!r} version {number} is left out: {error}", err=True)
    if as_json:
        entries = [
            {"name": fit.name, "version": fit.version, "live": live, "created": fit.created or None}
            | {"method": fit.correction.method, "inputs": fit.inputs, "rows": len(fit.row_hashes)}
            | {"people_labelled": fit.people_labelled, "model_labelled": fit.model_labelled}
            | {"figures": _figures(fit), "model": fit.basis.model}
            for fit, live in versions
        ]
        typer.echo(json.dumps(entries, indent=2))
        return
    taught = [fit for fit, _ in versions if fit.model_labelled]
    shares = ["accuracy", "agreement"] if taught else ["accuracy"]
    rows = (
        [
            str(fit),
            "live" if live else "",
            fit.method_in_words,
            str(len(fit.row_hashes)),
            *(_share(fit, name) for name in shares),
            _thresholds(fit),
        ]
        for fit, live in versions
    )
    print_table(["version", "", "method", "rows", *shares, "threshold"], rows)
    if taught:
        from scorer_service.quality.report import ON_AGREEMENT, origin  # Slow to import.

        print_lines([*map(origin, taught), ON_AGREEMENT])
    print_lines(f"Every other {kind} question gets a fitted temperature." for kind in folder.types)


def _figures(fit: Fit) -> dict[str, Any] | None:
    if not fit.figures:
        return None
    names = {"accuracy": "agreement", "precision": "wanted_agreement"} if fit.model_labelled else {}
    return {names.get(name, name): value for name, value in asdict(fit.figures).items()}


def _share(fit: Fit, name: str) -> str:
    figures = _figures(fit) or {}
    return f"{figures[name]:.3f}" if name in figures else "-"


def _thresholds(fit: Fit) -> str:
    sides = fit.figures.side_thresholds if fit.figures else ()
    named = zip(("yes ", "no "), sides, strict=True) if sides else [("", fit.threshold)]
    return ", ".join(side + ("-" if value is None else f"{value:.3f}") for side, value in named)


@app.command()
@command
def use(version: Annotated[str, typer.Argument(metavar="NAME@VERSION")]) -> None:
    """Make a version the live one, to roll back or forward."""
    with Folder.editing(_path()) as folder:
        folder.use(version)
    print_lines([f"{version} is live."])


@app.command()
@command
def delete(what: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")]) -> None:
    """Delete a version that is not live, or a whole classifier. Its numbers are not used again."""
    with Folder.editing(_path()) as folder:
        folder.delete(what)
    print_lines([f"{what} is deleted."])
