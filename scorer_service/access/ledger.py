"""Rates and credit. Each change locks its key's row before all else."""

import time
from collections.abc import Collection
from dataclasses import dataclass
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


class Account:
    """A key's credit and some of its charges. However many change, it takes six statements."""

    def __init__(self, connection: sa.Connection, key_id: int, call_ids: Collection[str]) -> None:
        self._connection, self._key_id = connection, key_id
        self._credit = self._opening_credit = _lock(connection, key_id).credit
        self._ours = charges.c.call_id.in_(call_ids)
        stored = connection.execute(charges.select().where(self._ours)).mappings()
        self._rows = {row["call_id"]: dict(row) for row in stored}
        self._now = time.time()
        self._reserved = reserved_tokens(connection, key_id, self._now)

    def reserve(self, charge: Charge, lease_s: float) -> None:
        """Replaces another attempt's reservation. A call that is paid for needs none."""
        if not self._rows.get(charge.call_id, {}).get("settled"):
            self._claim(charge, settled=False, kept_s=lease_s)
            self._reserved += charge.tokens * (lease_s > 0)

    def settle(self, charge: Charge) -> None:
        """Checks the credit again, so that not even a lapsed lease can overspend."""
        if (row := self._rows.get(charge.call_id)) and row["settled"]:
            row["attempt_id"] = ""  # Either attempt may be delivered, so neither may undo it.
        else:
            self._claim(charge, settled=True, kept_s=SETTLED_KEPT_S)
            self._spend(charge.tokens)

    def release(self, charge: Charge) -> None:
        """Undo this attempt, however far it came, unless another has taken over."""
        if (row := self._rows.get(charge.call_id)) and row["attempt_id"] == charge.attempt_id:
            self._reserved -= self._held(self._rows.pop(charge.call_id))
            self._spend(-charge.tokens * row["settled"])

    def save(self) -> None:
        self._connection.execute(charges.delete().where(self._ours))
        if self._rows:
            self._connection.execute(charges.insert(), list(self._rows.values()))
        if self._credit != self._opening_credit:
            change_key(self._connection, self._key_id, credit=self._credit)

    def _claim(self, charge: Charge, settled: bool, kept_s: float) -> None:
        credit, reserved = self._credit, self._reserved - self._held(self._rows.get(charge.call_id))
        # Credit is None if the limit was lifted a moment ago.
        if credit is not None and charge.tokens > credit - reserved:
            problem = f"the request needs {charge.tokens} tokens, and this key's credit is {credit}"
            if reserved:
                problem += f", of which running requests hold {reserved}"
            raise ScorerError(Reason.INSUFFICIENT_CREDIT, problem)
        state = {"settled": settled, "expires_at": self._now + kept_s}
        self._rows[charge.call_id], self._reserved = vars(charge) | state, reserved

    def _held(self, row: dict[str, Any] | None) -> int:
        return (
            int(row["tokens"])
            if row and not row["settled"] and row["expires_at"] > self._now
            else 0
        )

    def _spend(self, tokens: int) -> None:
        if self._credit is not None:
            self._credit -= tokens


def renew(connection: sa.Connection, held: Collection[Charge], lease_s: float) -> None:
    ours = charges.c.call_id.in_([charge.call_id for charge in held]), ~charges.c.settled
    # A row that is locked is being settled or released.
    free = sa.select(charges.c.call_id).where(*ours).with_for_update(skip_locked=True)
    renewal = charges.update().where(charges.c.call_id.in_(connection.scalars(free).all()))
    connection.execute(renewal.values(expires_at=time.time() + lease_s))


def reserved_tokens(connection: sa.Connection, key_id: int, now: float) -> int:
    live = charges.c.key_id == key_id, ~charges.c.settled, charges.c.expires_at > now
    return int(connection.scalar(sa.select(sa.func.sum(charges.c.tokens)).where(*live)) or 0)


def forget_expired(connection: sa.Connection) -> int:
    """One step of the sweep. Returns how many it deleted."""
    expired = sa.select(charges.c.call_id).where(charges.c.expires_at < time.time())
    ids = connection.scalars(expired.limit(SWEPT_ROWS).with_for_update(skip_locked=True)).all()
    return connection.execute(charges.delete().where(charges.c.call_id.in_(ids))).rowcount


def _lock(connection: sa.Connection, key_id: int) -> Any:
    query = keys.select().where(keys.c.id == key_id).with_for_update(key_share=True)
    return connection.execute(query).one()
