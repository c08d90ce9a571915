"""Texts as prompts for a sentence encoder, and its results as vectors of unit length."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer, normalizers

from scorer_service.engine.contract import Engine, Prompt, Tap, Tuner, common_length
from scorer_service.judging.legibility import Legibility
from scorer_service.judging.reading import Floats, Model, Pass, Results
from scorer_service.judging.state_text import values_text

Windows = list[Prompt]  # Of one text.


class Preparation(NamedTuple):
    """What sentence-transformers does to a text before it is encoded."""

    prefix: str = ""  # The encoder's default prompt.
    pools_prefix: bool = True
    lower_case: bool = False


class Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        engine: Engine,
        most_tokens: int,
        first_only: bool,
        digest: str,
        preparation: Preparation,
    ) -> None:
        """With `first_only` a text's vector is that of its first token, and else the mean."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if preparation.lower_case:
            steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
            tokenizer.normalizer = normalizers.Sequence(list(steps))
        self._prefix = preparation.prefix
        self._prefix_ids = tuple(tokenizer.encode(self._prefix, add_special_tokens=False).ids)
        tokenizer.encode_special_tokens = True  # In a text, they are text.
        self._prefix_as_text = tuple(tokenizer.encode(self._prefix, add_special_tokens=False).ids)
        self.tokenizer, self._first_only = tokenizer, first_only
        self.engine, self.digest = engine, digest
        self._legibility = Legibility(tokenizer)
        self.tuner: Tuner | None = None
        self.unrelated = 0.0  # The cosine of texts that have nothing in common.
        # The same weights and engine with no preparation, for the fits that were made that way.
        self.unprepared: Encoder | None = None
        probe = tokenizer.encode("a")
        start = probe.special_tokens_mask.index(0)
        self._before, self._after = tuple(probe.ids[:start]), tuple(probe.ids[start + 1 :])
        self._window = most_tokens - len(self._before + self._after)
        if self._window <= len(self._prefix_ids):
            raise ValueError("its prompt leaves no room for a text")
        self._unpooled = 0 if preparation.pools_prefix else len(self._before + self._prefix_ids)

    def can_read(self, state: str) -> bool:
        return state.isascii() or self._legibility.can_read(values_text(state))

    def windows(self, text: str) -> Windows:
        return self.windows_of_each([text])[0]

    def windows_of_each(self, texts: Sequence[str]) -> list[Windows]:
        """A long text is never cut: it becomes windows of equal length, each with the prefix."""
        found, texts = [], [self._prefix + text for text in texts]
        for encoding in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            ids = tuple(encoding.ids)
            # The end of the prefix, such as a space, can join the text's first token.
            kept = common_length(ids, self._prefix_as_text)
            joined = len(self._prefix_as_text) - kept
            prefix, ids = self._prefix_ids[: len(self._prefix_ids) - joined], ids[kept:]
            count = math.ceil(len(ids) / (self._window - len(prefix))) or 1
            bounds = itertools.pairwise(len(ids) * part // count for part in range(count + 1))
            found.append([self._prompt(prefix + ids[a:b]) for a, b in bounds])
        return found

    def _prompt(self, ids: tuple[int, ...]) -> Prompt:
        ids = self._before + ids + self._after
        start = min(self._unpooled, len(ids) - 1)
        return Prompt((), ids, (), (Tap(1, start, start + 1 if self._first_only else len(ids)),))


def passes_of(windows: Iterable[Prompt]) -> list[Pass]:
    return [Pass(window, Model.ENCODER) for window in windows]


def vector_of(windows: Windows, results: Results) -> Floats:
    total: Floats = sum(results[window].pooled[0] for window in windows)  # type: ignore[assignment]
    return np.asarray(total / (np.sqrt(total @ total) or 1))
