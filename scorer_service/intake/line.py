"""Bounds what bulk work holds at once. Past the bound it waits, first come first served."""

import asyncio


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
