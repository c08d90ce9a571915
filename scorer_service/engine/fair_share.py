"""Whose work the device does next. Plain arithmetic on the seconds that each party has had.

Time is shared, not tokens: a token of a long prompt, or of a large model, costs far more.
"""

import math
from collections.abc import Collection, Mapping

# A namespace, for its bulk work. All single requests are one party, None.
Party = str | None

# Parties that are this close to the one that has had least can share its chunk.
LEVEL_S = 0.05
# A stream's next rows follow its answers closely. While it is behind, the device waits so long for
# them; else it would lose a whole chunk to a neighbour each time that its queue ran dry.
PAUSE_S = 0.05
# After a quiet spell, single requests have the device to themselves for so long.
HEAD_START_S = 10


class FairShare:
    def __init__(self) -> None:
        self._spent_s: dict[Party, float] = {}
        self._served_at: dict[Party, float] = {}
        self._level_s = 0.0  # What the bulk party that was furthest behind had had. It never falls.
        self._bulk_seen_at, self._contended = -math.inf, False

    def due(self, waiting: Collection[Party], now: float) -> set[Party]:
        """Those who may run. If none of them is waiting, the device pauses for them."""
        self._served_at = {p: at for p, at in self._served_at.items() if now - at < PAUSE_S}
        if now - self._bulk_seen_at > HEAD_START_S and not self._contended:
            self._spent_s.clear()
        present = {*waiting, *self._served_at}
        # Absence earns no time, and a party's debt lapses once the others have caught up.
        spent = {
            party: max(self._spent_s.get(party, -math.inf), self._floor(party)) for party in present
        }
        self._spent_s = {p: s for p, s in self._spent_s.items() if s > self._floor(p)} | spent
        bulk = [seconds for party, seconds in spent.items() if party is not None]
        self._contended = bool(bulk)
        if not bulk:
            return present
        self._bulk_seen_at = now
        self._level_s, least = min(bulk), min(spent.values())
        if least == spent.get(None):  # Bulk work in their chunk would only delay them.
            return {None}
        return {p for p, seconds in spent.items() if p is not None and seconds <= least + LEVEL_S}

    def charge(self, tokens: Mapping[Party, int], seconds: float) -> None:
        """Divide the time of a chunk, or of a pause, in proportion."""
        if not self._contended:  # Single requests owe nothing for time that nobody else wanted.
            return
        for party, count in tokens.items():
            spent = self._spent_s.get(party, self._floor(party))
            self._spent_s[party] = spent + seconds * count / sum(tokens.values())

    def expect_more(self, parties: Collection[Party], now: float) -> None:
        self._served_at |= dict.fromkeys(parties, now)

    def _floor(self, party: Party) -> float:
        return self._level_s - (HEAD_START_S if party is None else 0)
