"""Rates and credit. Each function is one transaction, and locks its key's row before all else."""

import time
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sa

from scorer_service.access.keys import change_key
from scorer_service.access.schema import charges, keys
from scorer_service.errors import Reason, ScorerError

# Longer than any proxy goes on retrying.
SETTLED_KEPT_S = 3600
SWEPT_ROWS = 500


@dataclass(frozen=True)
class Charge:
    call_id: str  # The same for each of the proxy's attempts at one call.
    attempt_id: str
    key_id: int
    request_id: str
    tokens: int


def count_request(connection: sa.Connection, key_id: int) -> None:
    """The generic cell rate algorithm, with a burst of one minute's requests."""
    key, now = _lock(connection, key_id), time.time()
    if key.requests_per_minute is None:
        return
    due_at = max(key.rate_due_at, now) + 60 / key.requests_per_minute
    if (wait_s := due_at - now - 60) > 1e-3:  # Sums of Unix times round in the microseconds.
        raise rate_limited(key.requests_per_minute, wait_s)
    change_key(connection, key_id, rate_due_at=due_at)


def uncount_request(connection: sa.Connection, key_id: int) -> None:
    key = _lock(connection, key_id)
    change_key(connection, key_id, rate_due_at=key.rate_due_at - 60 / key.requests_per_minute)


def rate_limited(requests_per_minute: int | None, wait_s: float) -> ScorerError:
    problem = f"this key is limited to {requests_per_minute} requests a minute"
    return ScorerError(Reason.RATE_LIMITED, problem, retry_after_s=wait_s)


def reserve(connection: sa.Connection, charge: Charge, lease_s: float) -> None:
    """Replaces another attempt's reservation. A call that is paid for needs none."""
    credit = _lock(connection, charge.key_id).credit
    if not _is_paid(connection, charge):
        _claim(connection, charge, credit, settled=False, kept_s=lease_s)


def settle(connection: sa.Connection, charge: Charge) -> None:
    """Checks the credit again, so that not even a lapsed lease can overspend."""
    credit = _lock(connection, charge.key_id).credit
    if _is_paid(connection, charge):  # Either attempt may be delivered, so neither may undo it.
        connection.execute(charges.update().where(_of_call(charge)).values(attempt_id=""))
        return
    _claim(connection, charge, credit, settled=True, kept_s=SETTLED_KEPT_S)
    change_key(connection, charge.key_id, credit=keys.c.credit - charge.tokens)


def release(connection: sa.Connection, charge: Charge) -> None:
    """Undo this attempt, however far it came, unless another has taken over."""
    _lock(connection, charge.key_id)
    delete = charges.delete().where(_of_call(charge), charges.c.attempt_id == charge.attempt_id)
    if connection.scalar(delete.returning(charges.c.settled)):
        change_key(connection, charge.key_id, credit=keys.c.credit + charge.tokens)


def renew(connection: sa.Connection, held: Collection[Charge], lease_s: float) -> None:
    ours = charges.c.call_id.in_([charge.call_id for charge in held]), ~charges.c.settled
    connection.execute(charges.update().where(*ours).values(expires_at=time.time() + lease_s))


def reserved_tokens(connection: sa.Connection, key_id: int) -> int:
    live = charges.c.key_id == key_id, ~charges.c.settled, charges.c.expires_at > time.time()
    return int(connection.scalar(sa.select(sa.func.sum(charges.c.tokens)).where(*live)) or 0)


def forget_expired(connection: sa.Connection) -> int:
    """One step of the sweep. Returns how many it deleted."""
    expired = sa.select(charges.c.call_id).where(charges.c.expires_at < time.time())
    ids = connection.scalars(expired.limit(SWEPT_ROWS).with_for_update(skip_locked=True)).all()
    return connection.execute(charges.delete().where(charges.c.call_id.in_(ids))).rowcount


def _claim(
    connection: sa.Connection, charge: Charge, credit: int | None, settled: bool, kept_s: float
) -> None:
    connection.execute(charges.delete().where(_of_call(charge)))
    reserved = reserved_tokens(connection, charge.key_id)
    # Credit is None if the limit was lifted a moment ago.
    if credit is not None and charge.tokens > credit - reserved:
        problem = f"the request needs {charge.tokens} tokens, and this key's credit is {credit}"
        if reserved:
            problem += f", of which running requests hold {reserved}"
        raise ScorerError(Reason.INSUFFICIENT_CREDIT, problem)
    state = {"settled": settled, "expires_at": time.time() + kept_s}
    connection.execute(charges.insert().values(**asdict(charge), **state))


def _is_paid(connection: sa.Connection, charge: Charge) -> bool:
    return bool(connection.scalar(sa.select(charges.c.settled).where(_of_call(charge))))


def _of_call(charge: Charge) -> sa.ColumnElement[bool]:
    return charges.c.call_id == charge.call_id


def _lock(connection: sa.Connection, key_id: int) -> Any:
    query = keys.select().where(keys.c.id == key_id).with_for_update(key_share=True)
    return connection.execute(query).one()
