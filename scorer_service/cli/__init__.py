"""The `scorer` command, a module for each verb. Only this layer knows both service and bridge."""

import importlib
from importlib import metadata
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

# A verb's module is imported only when it runs, as some take seconds.
VERBS = {
    "serve": ("serve", "Load the model, then serve gRPC and the JSON formats."),
    "bridge": ("bridge", "Serve the JSON formats in front of a running scorer."),
    "score": ("score", "Answer one JSON request and print the response."),
    "batch": ("batch", "Answer the questions for every row of a file."),
    "sample": ("sample", "Pick the rows that are most worth labelling."),
    "eval": ("evaluate", "Measure answers against your labels."),
    "fit": ("fit", "Learn from your labels, and add a version of a classifier."),
    "fits": ("fits", "List classifiers, and choose their live versions."),
    "keys": ("keys", "Add, list and change API keys."),
    "recordings": ("recordings", "Read the requests of recorded keys."),
}
STYLE: Any = {
    "add_completion": False,
    "rich_markup_mode": None,  # Its boxes leave a third of the width for the text.
    "pretty_exceptions_enable": False,  # Its tracebacks can show variables, and so keys and texts.
}


class _Verbs(TyperGroup):
    def __init__(self, **options: Any) -> None:
        listed = {verb: TyperCommand(verb, help=summary) for verb, (_, summary) in VERBS.items()}
        options["commands"] = listed
        super().__init__(**options)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if (verb := args[0]) in VERBS:
            from scorer_service.cli.common import command

            name = VERBS[verb][0]
            module, holder = importlib.import_module(f"{__name__}.{name}"), typer.Typer(**STYLE)
            if hasattr(module, "app"):
                holder.add_typer(module.app, name=verb)
            else:
                holder.command(verb)(command(getattr(module, name)))
            self.commands[verb] = typer.main.get_group(holder).commands[verb]
        return super().resolve_command(ctx, args)


app = typer.Typer(cls=_Verbs, no_args_is_help=True, **STYLE)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"scorer {metadata.version('scorer-service')}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Answers typed questions about a text with probabilities read from a language model.

    Settings come from flags, else from SCORER_* environment variables, else from .env.
    """
