"""Tells a near copy of a training row from a new text, by MinHash. It keeps no text.

Versions store their sketches, so how a text becomes one must never change.
"""

import hashlib
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scorer_service.judging.state_text import values_text

Sketches = NDArray[np.uint8]

SKETCH_BYTES = 128
RUN_CHARS = 4
MOST_RUNS = 2048
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"sketch").digest(8 * SKETCH_BYTES), "<u8") | 1
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class NearCopies(NamedTuple):
    sketches: Sketches  # [SKETCH_BYTES, rows]
    least_shared: int  # Of their bytes.

    def holds(self, sketch: Sketches) -> bool:
        shared = (self.sketches == sketch[:, None]).sum(0, dtype=np.uint8)
        return bool(shared.max() >= self.least_shared)


def sketch_of(state: str) -> Sketches:
    """Two sketches have about the same share of bytes in common as their texts have of runs.

    Case and punctuation do not count, nor do words with a digit, such as ids and dates.
    """
    words = re.findall(r"\w+", text := values_text(state).casefold())
    text = " ".join([word for word in words if word.isalpha()] or words) or text
    chars = np.frombuffer(text.ljust(RUN_CHARS).encode("utf-32-le", "replace"), "<u4")
    runs = np.zeros(len(chars) - RUN_CHARS + 1, np.uint64)
    for offset in range(RUN_CHARS):
        runs = (runs + chars[offset : offset + len(runs)]) * _MIXER
        runs ^= runs >> np.uint64(32)
    least = (np.unique(runs)[:MOST_RUNS, None] * _MULTIPLIERS).min(0)
    return np.asarray(least >> np.uint64(32)).astype(np.uint8)
