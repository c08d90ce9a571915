"""scorer score"""

from typing import Annotated

import typer

from scorer_service.api.answer_columns import near_misses
from scorer_service.api.sessions import connected
from scorer_service.cli.common import ModelOption
from scorer_service.formats import classify, decisions, openai_decisions, system_one
from scorer_service.formats.json_bodies import Format, located, parse_json
from scorer_service.intake.limits import MAX_REQUEST_BYTES
from scorer_service.settings import load_settings


def score(
    file: Annotated[
        typer.FileBinaryRead,
        typer.Argument(help="A request in any of the JSON formats, or - for standard input."),
    ],
    model: ModelOption = None,
) -> None:
    """Answer one JSON request and print the response.

    Asks the server at SCORER_TARGET if that is set and --model is not; else loads the model.
    """
    body = parse_json(file.read(MAX_REQUEST_BYTES + 1))
    format_: Format = decisions if "input" in body else system_one
    if "classifiers" in body or ("scan" in body and "input" not in body):
        format_ = classify
    if decisions.is_openai_body(body):
        format_ = openai_decisions
    request = format_.to_rpc(body)
    with connected(load_settings(model=model)) as session, located(format_, request):
        response = session.evaluate(request).result()
    for note in sorted(near_misses(response)):
        typer.echo(note, err=True)
    typer.echo(format_.from_rpc(body, response).model_dump_json(indent=2).encode())
