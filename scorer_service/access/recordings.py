"""Answered requests, kept for the keys that ask for it."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa

from scorer_service.access.ledger import SWEPT_ROWS, Charge
from scorer_service.access.schema import keys, recordings

KEPT_S = 30 * 24 * 3600
# SQLite overwrites what it deletes, so a step takes as long as its rows are large.
SWEPT_BYTES = 4 * 2**20


class Recording(NamedTuple):
    request_id: str
    key_name: str
    created_at: float
    request: bytes
    response: bytes


def record(connection: sa.Connection, charge: Charge, request: bytes, response: bytes) -> None:
    """Replaces what an earlier attempt at the call recorded."""
    connection.execute(recordings.delete().where(recordings.c.call_id == charge.call_id))
    connection.execute(
        recordings.insert().values(
            call_id=charge.call_id,
            key_id=charge.key_id,
            request_id=charge.request_id,
            created_at=time.time(),
            request=request,
            response=response,
        )
    )


def find(
    connection: sa.Connection, key_name: str | None = None, request_id: str | None = None
) -> Iterator[Recording]:
    """Oldest first. Callers choose request ids, so several can share one."""
    query = sa.select(recordings, keys.c.name).join(keys).order_by(recordings.c.created_at)
    for column, wanted in ((keys.c.name, key_name), (recordings.c.request_id, request_id)):
        if wanted is not None:
            query = query.where(column == wanted)
    for row in connection.execute(query.execution_options(yield_per=16)):
        yield Recording(row.request_id, row.name, row.created_at, row.request, row.response)


def forget_expired(connection: sa.Connection) -> int:
    """One step of the sweep. Returns how many it deleted."""
    size = sa.func.length(recordings.c.request) + sa.func.length(recordings.c.response)
    expired = (
        sa.select(recordings.c.call_id, size)
        .where(recordings.c.created_at < time.time() - KEPT_S)
        .order_by(recordings.c.created_at)
        .limit(SWEPT_ROWS)
        .with_for_update(skip_locked=True)  # Replicas sweep side by side.
    )
    ids, total = [], 0
    for call_id, row_bytes in connection.execute(expired).all():
        ids.append(call_id)
        if (total := total + row_bytes) >= SWEPT_BYTES:
            break
    return connection.execute(recordings.delete().where(recordings.c.call_id.in_(ids))).rowcount
