"""A tokenizer in which no text can become a control token, unless it bears a secret mark."""

import hashlib
import itertools
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from tokenizers import Tokenizer

from scorer_service.engine.contract import TokenIds
from scorer_service.errors import SetupError
from scorer_service.intake.collector import without_collecting

# Stands for the letter before a seam, so that a part is not taken for the start of a text.
ANCHOR = "a"
SLICE_CHARS = 2**15
# Far more than a cut between two slices can add.
CUT_TOKENS = 64
FAR = 4  # Up to this many times the limit, a refusal gives the exact count.


class SafeTokenizer:
    """Safe to use from many threads: nothing changes the tokenizers after construction."""

    def __init__(self, source: Any) -> None:
        """`source` is a transformers tokenizer."""
        if not hasattr(source, "backend_tokenizer"):
            raise SetupError("the model needs a tokenizer.json")
        without_collecting(lambda: self._build(source.backend_tokenizer.to_str()))

    def _build(self, described: str) -> None:
        spec = json.loads(described) | {"truncation": None, "padding": None}
        self.vocabulary_digest = digest_of(written := json.dumps(spec, sort_keys=True))
        self._whole = Tokenizer.from_str(written)
        # Some tokenizers list runs of whitespace as added tokens. Those are text.
        self.reserved: dict[str, int] = {
            token["content"]: token["id"]
            for token in spec["added_tokens"]
            if token["content"].replace("▁", " ").strip()
        }
        self.mark = f"{secrets.randbits(128):040d}"  # Digits, which no change of case alters.
        renamed = _with_marks(spec, set(self.reserved), self.mark)
        self._plain = Tokenizer.from_str(json.dumps(renamed))
        self.anchor_tokens = len(self._plain.encode(ANCHOR, add_special_tokens=False))
        reserved_ids = set(self.reserved.values())
        spelled = self.parts([f":\n{text}" for text in self.reserved])
        for text, ids in zip(self.reserved, spelled, strict=True):
            if reserved_ids.intersection(ids):
                raise SetupError(f"the tokenizer cannot spell out its control token {text}")

    def parts(self, texts: Sequence[str]) -> list[TokenIds]:
        """Each text may hold anything, but follows a letter, and does not start with one."""
        return [ids[self.anchor_tokens :] for ids in self.whole_texts([ANCHOR + t for t in texts])]

    def whole_texts(self, texts: Sequence[str]) -> list[TokenIds]:
        # Unlike encode, the batch call releases the GIL.
        encodings = self._plain.encode_batch_fast(texts, add_special_tokens=False)
        return [tuple(encoding.ids) for encoding in encodings]

    def trusted(self, text: str) -> TokenIds:
        """The model's own tokenisation, with its control tokens. Never for users' text."""
        return tuple(self._whole.encode(text, add_special_tokens=False).ids)

    def far_past(self, text: str, limit: int) -> int | None:
        return far_past(text, limit, lambda part: len(self.parts([part])[0]))


def far_past(text: str, limit: int, count: Callable[[str], int]) -> int | None:
    """At least how many tokens it has, if it is so far past the limit that counting stopped.

    Whole, 2 MiB of text would take hundreds of MB.
    """
    starts = range(0, len(text) - SLICE_CHARS, SLICE_CHARS)
    counts = (count(text[at : at + SLICE_CHARS]) - CUT_TOKENS for at in starts)
    return next((total for total in itertools.accumulate(counts) if total > FAR * limit), None)


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _with_marks(spec: dict[str, Any], reserved: set[str], mark: str) -> dict[str, Any]:
    """Give each a name that no text holds. Deleting them would renumber the added tokens left."""
    model = spec["model"]
    names = {text: mark + text for text in reserved}
    # An added token can also stand in the vocabulary proper, where merges could reach it.
    if model["type"] == "BPE":
        model = model | {
            "vocab": {names.get(text, text): id_ for text, id_ in model["vocab"].items()},
            "merges": [two for two in model["merges"] if reserved.isdisjoint([*two, "".join(two)])],
            "unk_token": names.get(model["unk_token"], model["unk_token"]),
        }
    added = [t | {"content": names.get(t["content"], t["content"])} for t in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added, "post_processor": None}
