"""Texts as prompts for a sentence encoder, and its results as vectors of unit length."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from scorer_service.engine.contract import Engine, Prompt, Tap
from scorer_service.judging.readouts.base import Floats, Results

Windows = list[Prompt]  # Of one text.

# An encoder with a vocabulary this small knows one language, and spells out words of any other.
ONE_LANGUAGE_TOKENS = 60_000
MOST_PIECES_FOR_A_WORD = 1.6
MOST_UNKNOWN_SHARE = 0.1


class Encoder:
    def __init__(
        self, tokenizer: Tokenizer, engine: Engine, most_tokens: int, first_only: bool, digest: str
    ) -> None:
        """With `first_only` a text's vector is that of its first token, and else the mean."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True  # In a text, they are text.
        self._tokenizer, self._first_only = tokenizer, first_only
        self.engine, self.digest = engine, digest
        self.unrelated = 0.0  # The cosine of texts that have nothing in common.
        probe = tokenizer.encode("a")
        start = probe.special_tokens_mask.index(0)
        self._before, self._after = tuple(probe.ids[:start]), tuple(probe.ids[start + 1 :])
        self._window = most_tokens - len(self._before + self._after)
        self._unknown = getattr(tokenizer.model, "unk_token", None) or ""

    def windows(self, text: str) -> Windows:
        return self.windows_of_each([text])[0]

    def windows_of_each(self, texts: Sequence[str]) -> list[Windows]:
        """A long text is never cut: it becomes windows of equal length."""
        found = []
        for encoding in self._tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            ids = tuple(encoding.ids)
            count = math.ceil(len(ids) / self._window) or 1
            bounds = itertools.pairwise(len(ids) * part // count for part in range(count + 1))
            found.append([self._prompt(self._before + ids[a:b] + self._after) for a, b in bounds])
        return found

    def knows_language(self, text: str) -> bool:
        if self._tokenizer.get_vocab_size(False) > ONE_LANGUAGE_TOKENS:
            return True
        sample = self._tokenizer.encode(text[:1000], add_special_tokens=False)
        # One rare word, such as a name, can take this many pieces by itself.
        spelled_out = len(sample) - 4 > MOST_PIECES_FOR_A_WORD * len(set(sample.word_ids))
        return not spelled_out and sample.tokens.count(self._unknown) <= MOST_UNKNOWN_SHARE * len(
            sample
        )

    def _prompt(self, ids: tuple[int, ...]) -> Prompt:
        return Prompt((), ids, (), (Tap(1, 0, 1 if self._first_only else len(ids)),))


def vector_of(windows: Windows, results: Results) -> Floats:
    total: Floats = sum(results[window].pooled[0] for window in windows)  # type: ignore[assignment]
    return np.asarray(total / (np.sqrt(total @ total) or 1))
