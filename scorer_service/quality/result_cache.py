"""Keeps engines' results on disk, by a hash of each prompt. It holds no text and no token id."""

import contextlib
import copy
import hashlib
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from scorer_service.engine.contract import Engine, Prompt, PromptResult, Trace
from scorer_service.judging.catalogue import Readouts
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.served_model import ServedModel

logger = logging.getLogger(__name__)

FILE = "cache.sqlite"
SCHEMA = """
PRAGMA synchronous = OFF;
DROP TABLE IF EXISTS results;  -- An older cache, whose rows cannot be checked.
CREATE TABLE IF NOT EXISTS checked_results (key BLOB PRIMARY KEY, scores, pooled, checksum);
"""


@contextlib.contextmanager
def caching(served: ServedModel, folder: Path) -> Iterator[Evaluator]:
    """A copy of the model's evaluator that uses the cache. The model's own is left as it is."""
    with contextlib.closing(ResultCache(folder / FILE)) as cache:
        readouts = served.evaluator.readouts
        if encoder := copy.copy(readouts.encoder):
            encoder.engine = CachedEngine(encoder.engine, encoder.digest, cache)
        yield replace(
            served.evaluator,
            engine=CachedEngine(served.evaluator.engine, served.engine_digest, cache),
            readouts=Readouts(readouts.own, readouts.traits, encoder),
        )


class ResultCache:
    """It only saves time, so a fault costs a miss. A damaged file is made again, once."""

    def __init__(self, path: Path) -> None:
        self._path, self._usable, self._rebuilt = path, True, False
        self._database: sqlite3.Connection | None = None

    def find(self, key: bytes, prompt: Prompt) -> PromptResult | None:
        query = "SELECT scores, pooled, checksum FROM checked_results WHERE key = ?"
        for scores, pooled, checksum in self._execute(query, key):
            is_bytes = isinstance(scores, bytes) and isinstance(pooled, bytes)
            if is_bytes and checksum == _checksum(key, scores, pooled):
                taps = len(prompt.taps)
                vectors = np.split(np.frombuffer(pooled, np.float32), taps) if taps else []
                return PromptResult(tuple(np.frombuffer(scores).tolist()), tuple(vectors))
        return None

    def keep(self, key: bytes, result: PromptResult) -> None:
        scores, pooled = np.array(result.log_probs, float), np.array(result.pooled, np.float32)
        if np.isfinite(scores).all() and np.isfinite(pooled).all():
            row = key, scores.tobytes(), pooled.tobytes()
            self._execute("REPLACE INTO checked_results VALUES (?, ?, ?, ?)", *row, _checksum(*row))

    def close(self) -> None:
        self._usable = False
        self._disconnect()

    def _execute(self, statement: str, *values: bytes) -> list[Any]:
        if not self._usable:
            return []
        try:
            if not self._database:
                self._database = sqlite3.connect(self._path, timeout=10, isolation_level=None)
                self._database.executescript(SCHEMA)
            return self._database.execute(statement, values).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:  # Its message can quote the damage.
            self._recover(error)
            return []

    def _recover(self, error: Exception) -> None:
        self._disconnect()
        busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
        if not busy and not self._rebuilt:
            with contextlib.suppress(OSError):
                for suffix in ("-journal", ""):
                    Path(f"{self._path}{suffix}").unlink(missing_ok=True)
                self._rebuilt = True
                logger.warning("the cache %s was damaged, and is made again", self._path)
                return
        self._usable = False
        logger.warning("going on without the cache %s: %s", self._path, error)

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
            self._database = None


class CachedEngine:
    def __init__(self, engine: Engine, digest: str, cache: ResultCache) -> None:
        """`digest` is of all that decides the engine's results."""
        self._engine, self._digest, self._cache = engine, digest, cache
        self.layers = engine.layers

    async def score(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> list[PromptResult]:
        if any(prompt.tuned for prompt in prompts):  # Most such weights are tried only once.
            return await self._engine.score(prompts, namespace, trace)
        keys = [hashlib.sha256(f"{self._digest} {prompt}".encode()).digest() for prompt in prompts]
        results = list(map(self._cache.find, keys, prompts))
        if missing := [index for index, result in enumerate(results) if result is None]:
            computed = await self._engine.score([prompts[i] for i in missing], namespace, trace)
            for index, result in zip(missing, computed, strict=True):
                results[index] = result
                self._cache.keep(keys[index], result)
        return [result for result in results if result]

    async def aclose(self) -> None:
        """The engine is only borrowed."""


def _checksum(key: bytes, scores: bytes, pooled: bytes) -> bytes:
    return hashlib.sha256(b"%b%d %b%b" % (key, len(scores), scores, pooled)).digest()[:8]
