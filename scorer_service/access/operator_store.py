"""The store as an operator's command opens it, whether or not a server is running."""

import contextlib
from collections.abc import Iterator

import sqlalchemy as sa

from scorer_service.access import recordings
from scorer_service.access.store import Store
from scorer_service.settings import load_settings


@contextlib.contextmanager
def opened_store(*, writes: bool = True) -> Iterator[sa.Connection]:
    with contextlib.closing(Store(load_settings())) as store:
        store.migrate()
        with store.for_command() as connection:
            recordings.forget_expired(connection)  # No server may have run for a while.
        with store.for_command(writes=writes) as connection:
            yield connection
