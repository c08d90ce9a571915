"""What a running server asks about a key: who it is, whether it may, and what it pays."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Callable
from functools import partial

import sqlalchemy as sa

from scorer_service.access import ledger, recordings
from scorer_service.access.keyring import Keyring
from scorer_service.access.keys import Key
from scorer_service.access.ledger import Account, Charge
from scorer_service.access.store import TIMEOUT_S, Store
from scorer_service.access.sweep import sweep
from scorer_service.access.teller import Teller
from scorer_service.errors import Reason, ScorerError

CLEAN_EVERY_S = 60
REFUND_AGAIN_S = 1


class Gate:
    """A key with no rate, credit or recording causes no write."""

    def __init__(
        self, api_key: str | None, store: Store | None = None, lease_s: float = 30
    ) -> None:
        self.authenticate = Keyring(store, api_key).authenticate
        self._store = store
        self._teller = Teller(store) if store else None
        self._lease_s = lease_s
        self._held: set[Charge] = set()
        self._limited_until: dict[int, float] = {}
        self._refunds: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        upkeep = [asyncio.create_task(work) for work in (self._keep_leases(), self._keep_clean())]
        try:
            yield
        finally:
            if self._refunds:
                await asyncio.wait(self._refunds, timeout=TIMEOUT_S)
            for task in (*upkeep, *self._refunds):
                task.cancel()

    @contextlib.asynccontextmanager
    async def counting(self, key: Key, waits: bool = False) -> AsyncIterator[None]:
        """Count a request towards the key's rate, unless the server itself turns it away."""
        if not self._store or key.requests_per_minute is None:
            yield
            return
        while refusal := await self._count(self._store, key):
            if not waits:
                raise refusal
            await asyncio.sleep(refusal.retry_after_s or 0)
        try:
            yield
        except ScorerError as error:
            if error.reason in (Reason.OVERLOADED, Reason.UNAVAILABLE):
                with contextlib.suppress(ScorerError):
                    await self._store.run(partial(ledger.uncount_request, key_id=key.id), key.id)
                self._limited_until.pop(key.id, None)
            raise

    @contextlib.asynccontextmanager
    async def reserving(self, key: Key, charge: Charge) -> AsyncIterator[None]:
        """If the block fails or is cancelled, the call costs nothing, even once settled."""
        if not self._teller or key.credit is None:
            yield
            return
        self._held.add(charge)
        try:
            await self._teller.enter(
                charge, lambda _, account: account.reserve(charge, self._lease_s)
            )
            yield
        except BaseException:
            await asyncio.shield(self._release(self._teller, charge))
            raise
        finally:
            self._held.discard(charge)

    async def settle(
        self, key: Key, charge: Charge, exchange: Callable[[], tuple[bytes, bytes]]
    ) -> None:
        """`exchange` gives the request and the response, for a key that is recorded."""

        def write(connection: sa.Connection, account: Account) -> None:
            if key.credit is not None:
                account.settle(charge)
            if key.recorded:
                recordings.record(connection, charge, *exchange())

        if self._teller and (key.credit is not None or key.recorded):
            await self._teller.enter(charge, write)

    async def refund(self, key: Key, request_id: str, tokens: int) -> None:
        """It goes on trying after its caller has left, or while the store is down."""
        if self._teller and tokens:
            # A charge below zero, as the ledger settles each charge only once.
            charge = Charge(uuid.uuid4().hex, "", key.id, request_id, -tokens)
            self._refunds.add(task := asyncio.create_task(self._insist(self._teller, charge)))
            task.add_done_callback(self._refunds.discard)
            await asyncio.wait([task], timeout=REFUND_AGAIN_S)

    async def _insist(self, teller: Teller, charge: Charge) -> None:
        while True:
            with contextlib.suppress(ScorerError):
                return await teller.enter(charge, lambda _, account: account.settle(charge))
            await asyncio.sleep(REFUND_AGAIN_S)

    async def _count(self, store: Store, key: Key) -> ScorerError | None:
        """A refusal is remembered, so that a flood past the rate does not reach the store."""
        if (wait_s := self._limited_until.get(key.id, 0) - time.time()) > 0:
            return ledger.rate_limited(key.requests_per_minute, wait_s)
        try:
            await store.run(partial(ledger.count_request, key_id=key.id), key.id)
        except ScorerError as error:
            if error.reason is not Reason.RATE_LIMITED:
                raise
            self._limited_until[key.id] = time.time() + (error.retry_after_s or 0)
            return error
        return None

    async def _release(self, teller: Teller, charge: Charge) -> None:
        with contextlib.suppress(ScorerError):  # With the store down, the lease lapses.
            await teller.enter(charge, lambda _, account: account.release(charge))

    async def _keep_leases(self) -> None:
        while self._store:
            with contextlib.suppress(ScorerError):
                if held := list(self._held):
                    await self._store.run(partial(ledger.renew, held=held, lease_s=self._lease_s))
            await asyncio.sleep(self._lease_s / 3)

    async def _keep_clean(self) -> None:
        while self._store:
            with contextlib.suppress(ScorerError):
                if self._store.exists:
                    await sweep(self._store)
            await asyncio.sleep(CLEAN_EVERY_S)
