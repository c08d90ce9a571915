"""A damaged cache costs time, and never a value."""

import contextlib
import random
import sqlite3

import numpy as np
import pytest

from scorer_service.engine.contract import Prompt, PromptResult, Tap
from scorer_service.quality.result_cache import ResultCache

PROMPT = Prompt((), (1,), ((2,),), (Tap(1, 0, 1),))
KEYS = [b"key %d" % n for n in range(40)]


def hits(path):
    """Checks what it finds, and keeps what it misses."""
    found = 0
    with contextlib.closing(ResultCache(path)) as cache:
        for n, key in enumerate(KEYS):
            if result := cache.find(key, PROMPT):
                assert (result.log_probs, result.pooled[0].tolist()) == ((-n,), [n] * 64)
                found += 1
            else:
                cache.keep(key, PromptResult((-n,), (np.full(64, n, np.float32),)))
    return found


def run(statement):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript(statement)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:9000]),
        lambda path: path.write_bytes(b"garbage" * 999),
        run("UPDATE checked_results SET scores = zeroblob(8)"),
        run("UPDATE checked_results SET pooled = substr(pooled, 2)"),
        run("UPDATE checked_results SET scores = NULL, pooled = 'text'"),
        run("DROP TABLE checked_results; CREATE TABLE checked_results (other)"),
    ],
)
def test_a_damaged_cache_is_made_again(tmp_path, damage):
    path = tmp_path / "cache.sqlite"
    assert (hits(path), hits(path)) == (0, 40)
    damage(path)
    assert (hits(path) < 40, hits(path)) == (True, 40)


def test_flipped_bytes_never_give_a_wrong_value(tmp_path):
    hits(path := tmp_path / "cache.sqlite")
    whole, rng, found = path.read_bytes(), random.Random(0), []
    for _ in range(50):
        damaged = bytearray(whole)
        for _ in range(20):
            damaged[rng.randrange(len(whole))] = rng.randrange(256)
        path.write_bytes(damaged)
        found.append(hits(path))
    assert any(0 < count < 40 for count in found)


def test_a_cache_that_cannot_be_made_is_left_out(tmp_path, caplog):
    (tmp_path / "cache.sqlite").mkdir()
    assert (hits(tmp_path / "cache.sqlite"), caplog.text.count("without the cache")) == (0, 1)
