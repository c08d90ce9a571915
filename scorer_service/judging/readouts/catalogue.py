"""The readouts that one loaded model offers."""

from typing import NamedTuple

from scorer_service.judging.encoder import Encoder
from scorer_service.judging.readouts.auto import READS_LETTERS_FROM, Auto
from scorer_service.judging.readouts.balanced import Balanced
from scorer_service.judging.readouts.base import Readout
from scorer_service.judging.readouts.blended import Blended
from scorer_service.judging.readouts.features import EncoderVector, QuestionTaps, StateTaps
from scorer_service.judging.readouts.head import Head
from scorer_service.judging.readouts.names import Names
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.readouts.template.readout import Template
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION

# `names` and the encoder have not been measured beside a model of this size. Models that are
# called 4B have from 3.8 billion parameters.
UNMEASURED_FROM = 3.7e9


class ModelTraits(NamedTuple):
    layers: int = 0  # How many the engine can tap.
    parameters: int | None = None
    context_tokens: int = 2**15
    trained: bool = False  # On the lettered prompt.

    @property
    def keeps_balanced(self) -> bool:
        return self.trained or (self.parameters or UNMEASURED_FROM) >= UNMEASURED_FROM


class Readouts(dict[str, Readout]):
    """By name. One that the engine cannot run is absent."""

    def __init__(
        self, own: Plain | Template, traits: ModelTraits, encoder: Encoder | None = None
    ) -> None:
        """Weights that have a prompt of their own get no other."""
        self.own, self.tokenizer, self.traits, self.encoder = own, own.tokenizer, traits, encoder
        self._by_encoder: dict[str | None, Readouts] = {}
        if encoder:
            simpler = Readouts(own, traits, encoder.unprepared)
            digest = encoder.unprepared.digest if encoder.unprepared else None
            self._by_encoder = simpler._by_encoder | {digest: simpler}
        if isinstance(own, Template):
            super().__init__(template=own, auto=own)
        else:
            self._add_ours(own, traits, encoder)

    def _add_ours(self, plain: Plain, traits: ModelTraits, encoder: Encoder | None) -> None:
        def blended(readout: Readout) -> Readout:
            return Blended(readout, encoder) if encoder else readout

        balanced, names = Balanced(plain), blended(Names(plain.tokenizer))
        self.update(plain=plain, balanced=balanced, names=names, auto=balanced)
        if not traits.keeps_balanced:
            letters = (traits.parameters or 0) >= READS_LETTERS_FROM
            context = traits.context_tokens
            self["auto"] = Auto(plain, balanced, blended(balanced), names, letters, context)
        if traits.layers:
            self["head"] = Head(plain.tokenizer, traits.layers)
            self["state_taps"] = StateTaps(plain.tokenizer, traits.layers)
            self["question_taps"] = QuestionTaps(Names(plain.tokenizer), traits.layers)
        if encoder:
            self["encoder"] = EncoderVector(encoder)

    def with_encoder(self, digest: str | None) -> "Readouts":
        """With the encoder of this digest, or with none. For an unknown digest, these readouts."""
        return self._by_encoder.get(digest, self)

    def identity(self) -> list[object]:
        choices = [self.traits.keeps_balanced, self.encoder and self.encoder.digest]
        digests = [self.own.digest, self.tokenizer.vocabulary_digest]
        return [PROMPT_FORMAT_VERSION, self.own.probe.token_ids, *digests, *choices]
