"""Tokenises a chat prompt in parts, so that users' text can only ever become ordinary tokens.

The template's own text goes through the model's tokenizer. All else goes through a copy that
knows no control or added token. Parts meet where a letter is followed by punctuation; tokenizers
never merge across such a seam, so the parts add up to the ids of the whole prompt.
"""

from collections.abc import Sequence
from typing import Any

from scorer_service.engine.contract import TokenIds
from scorer_service.judging.chat_template import (
    Turns,
    answer_channel,
    around_message,
    require_template,
)
from scorer_service.judging.safe_tokenizer import ANCHOR, SafeTokenizer, digest_of


class ChatTokenizer(SafeTokenizer):
    def __init__(self, source: Any) -> None:
        require_template(source)
        self._turn_markers: list[str] = []
        super().__init__(source)
        self._source = source
        self._channel = answer_channel(source)
        self._after = around_message(source, ())[1] + self._channel
        self.template_digest = digest_of(str(source.chat_template) + self._channel)
        # Where no control token ends a turn, its plain words do, such as "Assistant:".
        if set(self.reserved.values()).isdisjoint(self.trusted(self._after)):
            lines = map(str.strip, self._after.splitlines())
            self._turn_markers = [line for line in lines if len(line) > 1]

    def opening(self, earlier: Turns, text: str) -> TokenIds:
        """All up to the user's message, then our own text, which ends in a letter."""
        return self.trusted(around_message(self._source, earlier)[0] + text)

    def parts(self, texts: Sequence[str]) -> list[TokenIds]:
        for marker in self._turn_markers:
            texts = [text.replace(marker, f"{marker[:-1]} {marker[-1]}") for text in texts]
        return super().parts(texts)

    def closing(self, text: str, answer: str) -> TokenIds:
        """Our own text, starting with punctuation; the end of the turn; the start of the answer."""
        return self.trusted(ANCHOR + text + self._after + answer)[self.anchor_tokens :]

    def whole(self, earlier: Turns, message: str, answer: str) -> TokenIds:
        """The model's own tokenisation. For checks only: the message can make control tokens."""
        before, after = around_message(self._source, earlier)
        return self.trusted(before + message + after + self._channel + answer)
