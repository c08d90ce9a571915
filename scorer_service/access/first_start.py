"""The key that the first start makes when no other exists."""

import contextlib
import os
import tempfile
from pathlib import Path

from scorer_service.access.key_file import key_path, new_key, read_key
from scorer_service.access.keys import add_key, all_keys, digest_of
from scorer_service.access.store import Store
from scorer_service.errors import SetupError

NAME = "first-start"


def first_start_key(store: Store, data_dir: Path) -> str | None:
    """Make it if the store has never held a key. Return it while it is in use."""
    with store.for_command() as connection:
        if not all_keys(connection):
            # Another replica may be doing the same.
            with contextlib.suppress(SetupError), connection.begin_nested():
                add_key(connection, NAME, _read_or_create_key(data_dir))
        in_use = {key.digest for key in all_keys(connection) if key.revoked_at is None}
    key = read_key(data_dir)
    return key if key and digest_of(key) in in_use else None


def _read_or_create_key(data_dir: Path) -> str:
    data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not key_path(data_dir).exists():
        # Written at mode 0600 and then linked: it is never readable by others, never half
        # written, and never replaces the key of a server that started at the same moment.
        with tempfile.NamedTemporaryFile("w", dir=data_dir) as draft:
            print(new_key(), file=draft, flush=True)
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, key_path(data_dir))
    key = read_key(data_dir)
    assert key is not None
    return key
