"""The shares of a device, on a simulated clock."""

from collections import Counter

import pytest

from scorer_service.engine.fair_share import HEAD_START_S, PAUSE_S, FairShare


def simulate(parties, seconds, shares=None, now=0.0):
    """Each party has (the time of its chunk, the time until it sends more). Counts their chunks."""
    shares, until, chunks = shares or FairShare(), now + seconds, Counter()
    ready_at = dict.fromkeys(parties, now)
    while now < until:
        waiting = {party for party, at in ready_at.items() if at <= now}
        due = shares.due(waiting, now) if waiting else set()
        if running := sorted(due & waiting, key=str):
            for party in running:
                shares.charge({party: 1}, parties[party][0])
                now += parties[party][0]
            shares.expect_more(running, now)
            ready_at |= {party: now + parties[party][1] for party in running}
            chunks.update(running)
        else:
            pause_s = min([PAUSE_S, *(at - now for at in ready_at.values() if at > now)])
            shares.charge(dict.fromkeys(due, 1), pause_s)
            now += pause_s + 1e-9
    return chunks


KINDS = [(4, 0), (0.3, 0.01), (0.1, 0), (0.004, 0.003), (0.02, 0.04), (0.03, 0.5)]


@pytest.mark.parametrize("neighbour", ["bob", None])
@pytest.mark.parametrize("other", KINDS)
@pytest.mark.parametrize("own", KINDS)
def test_a_key_keeps_a_third_of_its_rate_beside_any_other(own, other, neighbour):
    parties = {"ann": own, neighbour: other}
    together = simulate(parties, 100)
    for party, kind in parties.items():
        if kind[1] < PAUSE_S or max(own[0], other[0]) < 1:  # A slow sender waits out a chunk.
            assert together[party] >= simulate({party: kind}, 100)[party] / 3


def test_time_that_nobody_else_wanted_is_neither_owed_nor_saved_up():
    shares = FairShare()
    for start, party in enumerate(["bob", None, "ann"]):
        simulate({party: (1, 0)}, 500, shares, 500 * start)
    assert min(simulate({"ann": (1, 0), "bob": (1, 0)}, 10, shares, 1500).values()) >= 4
    chunks = simulate({"ann": (1, 0), None: (1, 0)}, HEAD_START_S + 10, shares, 1510)
    assert (chunks[None] - HEAD_START_S, chunks["ann"]) == pytest.approx((5, 5), abs=1)
