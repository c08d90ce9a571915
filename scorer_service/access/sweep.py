"""Deletes what has expired, in steps short enough for calls to pass between them."""

import asyncio
import time

from scorer_service.access import ledger, recordings
from scorer_service.access.store import Store


async def sweep(store: Store) -> None:
    for step in (recordings.forget_expired, ledger.forget_expired):
        while True:
            started = time.monotonic()
            if not await store.run(step):
                break
            # SQLite keeps no queue of writers. Another process gets in only while the file is free.
            await asyncio.sleep(time.monotonic() - started)
    await store.empty_log()
