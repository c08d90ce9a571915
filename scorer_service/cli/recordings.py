"""scorer recordings"""

import json
from typing import Annotated

import typer

from scorer_service.access.keys import all_keys
from scorer_service.access.recordings import Recording, find
from scorer_service.cli.common import command
from scorer_service.cli.keys import opened_store
from scorer_service.cli.terminal import utc_time
from scorer_service.errors import SetupError
from scorer_service.formats import system_one
from scorer_service.formats.json_bodies import Json, from_content
from scorer_service.v1 import scorer_pb2 as pb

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
        typer.echo(json.dumps(_row(recording), ensure_ascii=False, indent=2).encode())


@app.command()
@command
def export(
    key: Annotated[str | None, typer.Option(metavar="NAME", help="Only this key's.")] = None,
) -> None:
    """Print JSON Lines for eval and fit, oldest first. Fill in `expected` to label a row."""
    with opened_store(writes=False) as connection:
        if key is not None and key not in {stored.name for stored in all_keys(connection)}:
            raise SetupError(f"no key is named {key!r}; see scorer keys list")
        for recording in find(connection, key_name=key):
            typer.echo(json.dumps(_row(recording), ensure_ascii=False).encode())


def _row(recording: Recording) -> Json:
    request = pb.EvaluateRequest.FromString(recording.request)
    response = pb.EvaluateResponse.FromString(recording.response)
    return {
        "id": recording.request_id,
        "time": utc_time(recording.created_at),
        "key": recording.key_name,
        "state": from_content(request.state),
        "questions": {q.id: system_one.question_as_json(q) for q in request.questions},
        # Left empty: the model's own answers must not pass for labels.
        "expected": {question.id: None for question in request.questions},
        **system_one.from_rpc({}, response).model_dump(),
    }
