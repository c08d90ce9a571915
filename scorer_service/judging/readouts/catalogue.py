"""The readouts that one loaded model offers."""

from scorer_service.judging.readouts.balanced import Balanced
from scorer_service.judging.readouts.base import Readout
from scorer_service.judging.readouts.head import Head
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION


class Readouts(dict[str, Readout]):
    """By name. One that the engine cannot run is absent."""

    def __init__(self, plain: Plain, layers: int) -> None:
        """`layers` is how many the engine can tap."""
        super().__init__(plain=plain, balanced=Balanced(plain))
        self.plain = plain
        if layers:
            self["head"] = Head(plain.tokenizer, layers)

    def identity(self) -> list[object]:
        plain, tokenizer = self.plain, self.plain.tokenizer
        digests = [tokenizer.template_digest, tokenizer.vocabulary_digest]
        return [PROMPT_FORMAT_VERSION, plain.opening, plain.closings, *digests]
