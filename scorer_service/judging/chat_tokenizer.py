"""Tokenises a chat prompt in parts, so that users' text can only ever become ordinary tokens.

The template's own text goes through the model's tokenizer. All else goes through a copy that
knows no control or added token. Parts meet where a letter is followed by punctuation; tokenizers
never merge across such a seam, so the parts add up to the ids of the whole prompt.
"""

import hashlib
import itertools
import json
import secrets
from collections.abc import Sequence
from typing import Any

from tokenizers import Tokenizer

from scorer_service.engine.contract import TokenIds
from scorer_service.errors import SetupError
from scorer_service.judging.chat_template import Turns, answer_channel, around_message

# Stands for the letter before a seam, so that a part is not taken for the start of a text.
ANCHOR = "a"
SLICE_CHARS = 2**15
# Far more than a cut between two slices can add.
CUT_TOKENS = 64
FAR = 4  # Up to this many times the limit, a refusal gives the exact count.


class ChatTokenizer:
    """Safe to use from many threads: nothing changes the tokenizers after construction."""

    def __init__(self, source: Any) -> None:
        """`source` is a transformers tokenizer."""
        if not source.chat_template:
            raise SetupError(
                "the model has no chat template; name a file with SCORER_CHAT_TEMPLATE"
            )
        if not hasattr(source, "backend_tokenizer"):
            raise SetupError("the model needs a tokenizer.json")
        self._source = source
        self._channel = answer_channel(source)
        self._after = around_message(source, ())[1] + self._channel
        self.template_digest = _digest(str(source.chat_template) + self._channel)
        spec = json.loads(source.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self.vocabulary_digest = _digest(json.dumps(spec, sort_keys=True))
        self._whole = Tokenizer.from_str(json.dumps(spec))
        # Some tokenizers list runs of whitespace as added tokens. Those are text.
        reserved = {
            token["content"]: token["id"]
            for token in spec["added_tokens"]
            if token["content"].replace("▁", " ").strip()
        }
        self._plain = Tokenizer.from_str(json.dumps(_without_tokens(spec, set(reserved))))
        self._anchor_tokens = len(self._plain.encode(ANCHOR, add_special_tokens=False))

        reserved_ids = set(reserved.values())
        # Where no control token ends a turn, its plain words do, such as "Assistant:".
        ends_in_words = reserved_ids.isdisjoint(self._encode(self._after))
        lines = map(str.strip, self._after.splitlines())
        self._turn_markers = [line for line in lines if ends_in_words and len(line) > 1]
        for text, ids in zip(reserved, self.parts([f":\n{t}" for t in reserved]), strict=True):
            if reserved_ids.intersection(ids):
                raise SetupError(f"the tokenizer cannot spell out its control token {text}")

    def opening(self, earlier: Turns, text: str) -> TokenIds:
        """All up to the user's message, then our own text, which ends in a letter."""
        return self._encode(around_message(self._source, earlier)[0] + text)

    def parts(self, texts: Sequence[str]) -> list[TokenIds]:
        """Each text may hold anything, but starts with punctuation and ends in a letter."""
        for marker in self._turn_markers:
            texts = [text.replace(marker, f"{marker[:-1]} {marker[-1]}") for text in texts]
        # Unlike encode, the batch call releases the GIL.
        encodings = self._plain.encode_batch_fast(
            [ANCHOR + text for text in texts], add_special_tokens=False
        )
        return [tuple(encoding.ids[self._anchor_tokens :]) for encoding in encodings]

    def far_past(self, text: str, limit: int) -> int | None:
        """At least how many tokens it has, if it is so far past the limit that counting stopped.

        Whole, 2 MiB of text would take hundreds of MB.
        """
        starts = range(0, len(text) - SLICE_CHARS, SLICE_CHARS)
        counts = (len(self.parts([text[at : at + SLICE_CHARS]])[0]) - CUT_TOKENS for at in starts)
        return next((total for total in itertools.accumulate(counts) if total > FAR * limit), None)

    def closing(self, text: str, answer: str) -> TokenIds:
        """Our own text, starting with punctuation; the end of the turn; the start of the answer."""
        return self._encode(ANCHOR + text + self._after + answer)[self._anchor_tokens :]

    def whole(self, earlier: Turns, message: str, answer: str) -> TokenIds:
        """The model's own tokenisation. For checks only: the message can make control tokens."""
        before, after = around_message(self._source, earlier)
        return self._encode(before + message + after + self._channel + answer)

    def _encode(self, text: str) -> TokenIds:
        return tuple(self._whole.encode(text, add_special_tokens=False).ids)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _without_tokens(spec: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """Give each a name that no text holds. Deleting them would renumber the added tokens left."""
    secret = secrets.token_hex(16)
    model = spec["model"]
    names = {text: secret + text for text in reserved}
    # An added token can also stand in the vocabulary proper, where merges could reach it.
    if model["type"] == "BPE":
        model = model | {
            "vocab": {names.get(text, text): id_ for text, id_ in model["vocab"].items()},
            "merges": [two for two in model["merges"] if reserved.isdisjoint([*two, "".join(two)])],
            "unk_token": names.get(model["unk_token"], model["unk_token"]),
        }
    added = [t | {"content": names.get(t["content"], t["content"])} for t in spec["added_tokens"]]
    return spec | {"model": model, "added_tokens": added, "post_processor": None}
