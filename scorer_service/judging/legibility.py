"""Whether an encoder's vocabulary covers a text. To it, all texts that it lacks look alike."""

import itertools
import json
import unicodedata

from tokenizers import Tokenizer

# One such character says as much as a word's piece does, so a token for each is no sign of trouble.
SYLLABLES = ("CJK", "HANGUL SYLLABLE")


class Legibility:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, model = tokenizer, json.loads(tokenizer.to_str())["model"]
        self._unknown = model.get("unk_id", tokenizer.token_to_id(model.get("unk_token") or ""))

    def can_read(self, text: str) -> bool:
        """Not if half of it is unknown to the vocabulary, or is spelled out letter by letter."""
        if text.isascii():
            return True
        encoding, read = self._tokenizer.encode(text, add_special_tokens=False), set[int]()
        spans = [span for span in encoding.offsets if span[0] < span[1]]
        split = {span for span, following in itertools.pairwise(spans) if span == following}
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True):
            piece = text[start:stop].strip()
            whole = len(piece) > 1 or ((start, stop) not in split and _stands_alone(piece))
            if token != self._unknown and whole:
                read.update(range(start, stop))
        counted = [at for at, char in enumerate(text) if unicodedata.category(char)[0] in "LS"]
        return 2 * sum(at in read for at in counted) > len(counted) or not counted


def _stands_alone(char: str) -> bool:
    return char.isascii() or not char.isalpha() or unicodedata.name(char, "").startswith(SYLLABLES)
