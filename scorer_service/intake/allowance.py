"""Bounds what the server holds at once. Past a bound it refuses at once, and nothing waits."""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from scorer_service.errors import Reason, ScorerError

# A request counts as no more than this share. So the largest legal one can always run, and two
# of them still leave room for short ones.
LARGEST_SHARE = 0.4
# One key cannot take the rest, so it cannot shut the others out.
KEY_SHARE = 0.9


class Allowance:
    def __init__(self, capacity: int, unit: str) -> None:
        self._capacity = capacity
        self._unit = unit
        self._by_key = Counter[Hashable]()
        self.held = 0

    @contextlib.contextmanager
    def share(self, key: Hashable) -> Iterator[Callable[[int], None]]:
        """Yield a function that sets how much one request holds, or refuses it."""
        own = 0

        def hold(amount: int) -> None:
            nonlocal own
            more = min(amount, max(int(self._capacity * LARGEST_SHARE), 1)) - own
            keys = self._by_key[key]
            past_share = keys > own and keys + more > self._capacity * KEY_SHARE
            if more > 0 and (past_share or self.held + more > self._capacity):
                problem = f"the queue of {self._capacity} {self._unit} has no room; retry shortly"
                raise ScorerError(Reason.OVERLOADED, problem, retry_after_s=1)
            own += more
            self.held += more
            self._by_key[key] += more
            if not self._by_key[key]:
                del self._by_key[key]

        try:
            yield hold
        finally:
            hold(0)
