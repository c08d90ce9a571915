"""scorer keys"""

import json
import time
from typing import Annotated

import typer

from scorer_service.access.key_file import key_path, new_key, read_key
from scorer_service.access.keys import (
    MAX_CREDIT,
    Key,
    add_key,
    all_keys,
    change_key,
    digest_of,
    find_key,
)
from scorer_service.access.ledger import reserved_tokens
from scorer_service.access.moments import WHEN_HELP, expiry, unix_time, utc_time
from scorer_service.access.operator_store import opened_store
from scorer_service.atomic_file import replacing
from scorer_service.cli.common import command
from scorer_service.cli.terminal import print_table
from scorer_service.errors import SetupError
from scorer_service.settings import load_settings

app = typer.Typer(
    help="Add, list and change API keys. A running server sees a change within two seconds.",
    no_args_is_help=True,
)

Name = Annotated[str, typer.Argument(help="The key's name, such as a team's.")]


@app.command()
@command
def add(
    name: Name,
    credit: Annotated[
        int | None, typer.Option(metavar="TOKENS", min=0, max=MAX_CREDIT, help="Tokens to spend.")
    ] = None,
    requests_per_minute: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10**7, help="The highest rate.")
    ] = None,
    models: Annotated[
        list[str] | None, typer.Option(metavar="ID,...", help="The only models that it may use.")
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Keep its requests and answers for 30 days.")
    ] = False,
    expires: Annotated[str | None, typer.Option(metavar="WHEN", help=WHEN_HELP)] = None,
) -> None:
    """Make a key and print it. It is shown only this once. A limit left out does not apply."""
    allowed = [id_.strip() for listed in models or [] for id_ in listed.split(",") if id_.strip()]
    if models and not allowed:
        raise SetupError("--models names no model")
    expires_at = expiry(expires)
    secret, limits = new_key(), {"credit": credit, "requests_per_minute": requests_per_minute}
    with opened_store() as connection:
        add_key(
            connection,
            name,
            secret,
            record,
            models=allowed or None,
            expires_at=expires_at,
            **limits,
        )
    typer.echo(secret)


@app.command("list")
@command
def list_keys(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
) -> None:
    """Show each key's limits and credit. SCORER_API_KEY is not stored, so it is not listed."""
    with opened_store(writes=False) as connection:
        listed = [
            (key, reserved_tokens(connection, key.id, time.time())) for key in all_keys(connection)
        ]
    if as_json:
        entries = [
            {
                "name": key.name,
                "created": utc_time(key.created_at),
                "revoked": key.revoked_at and utc_time(key.revoked_at),
                "expires": key.expires_at and utc_time(key.expires_at),
                "overlap_ends": key.old_expires_at and utc_time(key.old_expires_at),
                "credit": key.credit,
                "reserved": reserved,
                "requests_per_minute": key.requests_per_minute,
                "models": key.models,
                "recorded": key.recorded,
            }
            for key, reserved in listed
        ]
        typer.echo(json.dumps(entries, indent=2))
        return
    rows = (
        [
            key.name,
            _status(key),
            "no limit" if key.credit is None else str(key.credit),
            str(reserved),
            str(key.requests_per_minute or "no limit"),
            ", ".join(key.models or ["any"]),
        ]
        for key, reserved in listed
    )
    print_table(["name", "status", "credit", "reserved", "per minute", "models"], rows)


def _status(key: Key) -> str:
    if key.revoked_at or key.has_expired(key.digest):
        return "revoked" if key.revoked_at else "expired"
    status = "recorded" if key.recorded else "active"
    return f"{status} until {utc_time(key.expires_at)}" if key.expires_at else status


@app.command()
@command
def rotate(
    name: Name,
    overlap: Annotated[
        str, typer.Option(metavar="WHEN", help=f"When the present secret ends. {WHEN_HELP}")
    ] = "24h",
    expires: Annotated[
        str | None,
        typer.Option(metavar="WHEN", help="When the key ends.", show_default="as before"),
    ] = None,
) -> None:
    """Give a key a new secret, and print it. Its name, limits, credit and recordings stay."""
    secret, ends_at = new_key(), unix_time(overlap)
    with opened_store() as connection:
        key = find_key(connection, name)
        if key.has_expired(key.digest) and not expires:
            raise SetupError(f"{name} has expired; say with --expires how long it should last now")
        change_key(
            connection,
            key.id,
            digest=digest_of(secret),
            expires_at=expiry(expires) if expires else key.expires_at,
            old_digest=key.digest,
            old_expires_at=min(ends_at, key.expires_at or ends_at),
        )
    typer.echo(secret)
    data_dir = load_settings().data_dir
    if digest_of(read_key(data_dir) or "") == key.digest:
        with replacing(key_path(data_dir)) as draft:
            draft.touch(mode=0o600)
            draft.write_text(f"{secret}\n")


@app.command()
@command
def expire(
    name: Name, when: Annotated[str, typer.Argument(help=f"{WHEN_HELP} Or the word never.")]
) -> None:
    """Set when a key ends."""
    expires_at = expiry(when)
    with opened_store() as connection:
        change_key(connection, find_key(connection, name).id, expires_at=expires_at)
    typer.echo(f"{name} expires {f'at {utc_time(expires_at)}' if expires_at else 'never'}")


@app.command()
@command
def revoke(name: Name) -> None:
    """End a key for good. Its name becomes free, and its recordings stay until they expire."""
    with opened_store() as connection:
        key = find_key(connection, name)
        change_key(connection, key.id, revoked_at=time.time())
    data_dir = load_settings().data_dir
    if digest_of(read_key(data_dir) or "") == key.digest:
        key_path(data_dir).unlink()
    typer.echo(f"{name} is revoked")


@app.command(context_settings={"ignore_unknown_options": True})  # So that -5 is a number.
@command
def credit(
    name: Name,
    tokens: Annotated[int | None, typer.Argument(help="Tokens to add; negative to take.")] = None,
    set_: Annotated[bool, typer.Option("--set", help="Make TOKENS the whole credit.")] = False,
    unlimited: Annotated[bool, typer.Option("--unlimited", help="Lift the limit.")] = False,
) -> None:
    """Add to a key's credit, or set it, and print what it has. With no TOKENS, only print."""
    if (unlimited and tokens is not None) or (set_ and tokens is None):
        raise SetupError("give TOKENS, or TOKENS with --set, or --unlimited alone")
    with opened_store() as connection:
        key = find_key(connection, name)
        total = None if unlimited else key.credit
        if tokens is not None:
            if key.credit is None and not set_:
                raise SetupError(f"{name} has no limit on credit; give it one with --set")
            total = tokens + (0 if set_ else key.credit or 0)
            if not 0 <= total <= MAX_CREDIT:
                raise SetupError(f"the credit would be {total}; 0 to {MAX_CREDIT} are allowed")
        change_key(connection, key.id, credit=total)
    typer.echo("no limit" if total is None else total)


@app.command()
@command
def record(name: Name, on: Annotated[bool, typer.Option("--on/--off")] = True) -> None:
    """Start or stop keeping a key's requests and answers, each for 30 days."""
    with opened_store() as connection:
        change_key(connection, find_key(connection, name).id, recorded=on)
    typer.echo(f"{name} is {'recorded' if on else 'not recorded'}")
