"""Finds the key behind a call, from a copy of the store's keys that is at most a second old."""

import asyncio
import hmac
import time

from scorer_service.access.keys import Key, all_keys, digest_of
from scorer_service.access.store import Store
from scorer_service.errors import Reason, ScorerError

MAX_AGE_S = 1


class Keyring:
    def __init__(self, store: Store | None, api_key: str | None) -> None:
        self._store = store
        self._configured = Key(0, "$SCORER_API_KEY", digest_of(api_key)) if api_key else None
        self._reading: asyncio.Task[dict[str, Key] | ScorerError] | None = None
        self._read_at = 0.0

    async def authenticate(self, authorization: str) -> Key:
        scheme, _, secret = authorization.partition(" ")
        if scheme.lower() == "bearer":
            digest = digest_of(secret.strip())
            if self._configured and hmac.compare_digest(digest, self._configured.digest):
                return self._configured
            if key := (await self._stored()).get(digest):
                if key.has_expired(digest):
                    raise ScorerError(Reason.UNAUTHENTICATED, "the key has expired")
                return key
        problem = "the key is missing or wrong; send it as 'Authorization: Bearer <key>'"
        raise ScorerError(Reason.UNAUTHENTICATED, problem)

    async def _stored(self) -> dict[str, Key]:
        """Callers share one reading, so a flood of wrong keys does not reach the store."""
        now = time.monotonic()
        if not self._reading or (self._reading.done() and now - self._read_at > MAX_AGE_S):
            self._reading, self._read_at = asyncio.create_task(self._read()), now
        result = await asyncio.shield(self._reading)
        if isinstance(result, ScorerError):
            raise ScorerError(result.reason, result.problems, retry_after_s=result.retry_after_s)
        return result

    async def _read(self) -> dict[str, Key] | ScorerError:
        if not self._store or not self._store.exists:
            return {}
        try:
            stored = await self._store.run(all_keys, writes=False)
        except ScorerError as error:
            return error
        in_use = (key for key in stored if key.revoked_at is None)
        return {digest: key for key in in_use for digest in (key.digest, key.old_digest) if digest}
