"""Writes charges to the store. Those that wait for one key share its next transaction."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import sqlalchemy as sa

from scorer_service.access.ledger import Account, Charge
from scorer_service.access.store import Store
from scorer_service.errors import ScorerError

Step = Callable[[sa.Connection, Account], None]  # If it raises ScorerError, it has changed nothing.


class _Entry(NamedTuple):
    charge: Charge
    step: Step
    done: asyncio.Future[None]


class Teller:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting = defaultdict[int, list[_Entry]](list)
        self._writers: dict[int, asyncio.Task[None]] = {}

    async def enter(self, charge: Charge, step: Step) -> None:
        """A key's steps are taken in the order in which they come."""
        self._waiting[charge.key_id].append(entry := _Entry(charge, step, asyncio.Future()))
        if charge.key_id not in self._writers:
            self._writers[charge.key_id] = asyncio.create_task(self._write(charge.key_id))
        await entry.done

    async def _write(self, key_id: int) -> None:
        while entries := [e for e in self._waiting.pop(key_id, []) if not e.done.cancelled()]:
            try:
                errors = await self._store.run(partial(_take_steps, key_id, entries), key_id)
            except Exception as failure:
                errors = [failure] * len(entries)
            for entry, error in zip(entries, errors, strict=True):
                if error and not entry.done.cancelled():
                    entry.done.set_exception(error)
                elif not entry.done.cancelled():
                    entry.done.set_result(None)
        del self._writers[key_id]


def _take_steps(
    key_id: int, entries: list[_Entry], connection: sa.Connection
) -> list[Exception | None]:
    account = Account(connection, key_id, {entry.charge.call_id for entry in entries})
    errors: list[Exception | None] = []
    for entry in entries:
        try:
            entry.step(connection, account)
            errors.append(None)
        except ScorerError as error:
            errors.append(error)
    account.save()
    return errors
