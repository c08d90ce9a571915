"""Keeps an engine's results on disk, by a hash of each prompt. It holds no text and no token id."""

import contextlib
import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from scorer_service.engine.contract import Engine, Prompt, PromptResult, Trace
from scorer_service.errors import SetupError

FILE = "cache.sqlite"


class CachedEngine:
    def __init__(self, engine: Engine, digest: str, folder: Path) -> None:
        """`digest` is of all that decides the engine's results."""
        self._engine, self._digest, self._path = engine, digest, folder / FILE
        self.layers = engine.layers
        with self._explained():
            self._database = sqlite3.connect(self._path, timeout=60)
            self._database.executescript(
                "PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS results (key BLOB PRIMARY KEY, scores, pooled)"
            )

    async def score(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> list[PromptResult]:
        keys = [hashlib.sha256(f"{self._digest} {prompt}".encode()).digest() for prompt in prompts]
        with self._explained():
            results = list(map(self._find, keys, prompts))
        if missing := [index for index, result in enumerate(results) if result is None]:
            computed = await self._engine.score([prompts[i] for i in missing], namespace, trace)
            with self._explained(), self._database:
                for index, result in zip(missing, computed, strict=True):
                    results[index] = result
                    row = np.array(result.log_probs).tobytes(), np.array(result.pooled).tobytes()
                    if np.isfinite(result.log_probs).all():
                        self._database.execute(
                            "REPLACE INTO results VALUES (?, ?, ?)", (keys[index], *row)
                        )
        return [result for result in results if result]

    async def aclose(self) -> None:
        self._database.close()
        await self._engine.aclose()

    def _find(self, key: bytes, prompt: Prompt) -> PromptResult | None:
        query = "SELECT scores, pooled FROM results WHERE key = ?"
        if not (row := self._database.execute(query, [key]).fetchone()):
            return None
        pooled = (
            np.split(np.frombuffer(row[1], np.float32), len(prompt.taps)) if prompt.taps else []
        )
        return PromptResult(tuple(np.frombuffer(row[0]).tolist()), tuple(pooled))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise SetupError(f"cannot use the cache {self._path}: {error}. Delete it") from None
