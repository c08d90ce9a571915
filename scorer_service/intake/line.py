"""Bounds what bulk work holds at once. Past the bound it waits, first come first served."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Hashable

# A request that takes more of a key's share than this is long. It runs over several chunks, and
# holds memory all that time, so all keys' long requests together get only a few shares.
LONG, LONG_SHARES = 1 / 8, 3


class Line:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._front = asyncio.Lock()
        self._freed = asyncio.Event()
        self.held = 0

    async def take(self, amount: int) -> None:
        """More than the capacity is let in alone."""
        async with self._front:
            while self.held and self.held + amount > self._capacity:
                self._freed.clear()
                await self._freed.wait()
            self.held += amount

    def give_back(self, amount: int) -> None:
        self.held -= amount
        self._freed.set()

    @contextlib.asynccontextmanager
    async def holding(self, amount: int) -> AsyncIterator[None]:
        await self.take(amount)
        try:
            yield
        finally:
            self.give_back(amount)


class LinesByKey:
    """Each key has a share of its own, so that it never waits behind one other key."""

    def __init__(self, share: int) -> None:
        self._share, self._long = share, Line(LONG_SHARES * share)
        self._lines = weakref.WeakValueDictionary[Hashable, Line]()

    @property
    def held(self) -> int:
        return sum(line.held for line in self._lines.values())

    @contextlib.asynccontextmanager
    async def holding(self, key: Hashable, amount: int) -> AsyncIterator[None]:
        own, is_long = self._lines.setdefault(key, Line(self._share)), amount > LONG * self._share
        shared = self._long.holding(min(amount, self._share))
        async with own.holding(amount), shared if is_long else contextlib.nullcontext():
            yield
