"""The readouts and the sources of features that one loaded model offers, by name."""

import uuid
from typing import NamedTuple

from scorer_service.judging.encoder import Encoder, passes_of
from scorer_service.judging.features.encoder_vector import EncoderVector
from scorer_service.judging.features.last_state import LastState
from scorer_service.judging.features.taps import QuestionTaps, StateTaps
from scorer_service.judging.reading import FeatureSource, Pass, Readout
from scorer_service.judging.readouts import auto, frozen
from scorer_service.judging.readouts.balanced import Balanced
from scorer_service.judging.readouts.names import Names
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.readouts.question_first import QuestionFirst
from scorer_service.judging.readouts.shortlist import Shortlist
from scorer_service.judging.readouts.state_first import StateFirst
from scorer_service.judging.readouts.template.readout import Template
from scorer_service.judging.safe_tokenizer import far_past
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION

# The settings under which an unfitted answer can depend on the encoder.
ENCODER_READOUTS = ("auto", "names", "shortlist")


class ModelTraits(NamedTuple):
    layers: int = 0  # How many the engine can tap.
    parameters: int | None = None
    context_tokens: int = 2**15
    trained: bool = False  # On the lettered prompt.


class Readouts(dict[str, Readout]):
    """What the engine cannot run is absent."""

    def __init__(
        self, own: Plain | Template | None, traits: ModelTraits, encoder: Encoder | None = None
    ) -> None:
        """Weights that have a prompt of their own get no other. With no `own`, there are none."""
        self.own, self.traits, self.encoder = own, traits, encoder
        self.sources: dict[str, FeatureSource] = {}
        self._frozen: dict[str, Readout] = {}
        self._by_encoder: dict[str | None, Readouts] = {}
        if encoder:
            simpler = Readouts(own, traits, encoder.unprepared)
            digest = encoder.unprepared.digest if encoder.unprepared else None
            self._by_encoder = simpler._by_encoder | {digest: simpler}
        if isinstance(own, Template):
            super().__init__(template=own, auto=own)
        elif own:
            self._add_ours(own, traits, encoder)
        if encoder:
            self.sources["encoder"] = EncoderVector(encoder)

    def _add_ours(self, plain: Plain, traits: ModelTraits, encoder: Encoder | None) -> None:
        balanced, names = Balanced(plain), Names(plain.tokenizer)
        first = QuestionFirst(plain, names, traits.context_tokens)
        state_first = StateFirst(balanced)
        shortlist = Shortlist(first, state_first, plain, encoder)
        self.update(
            plain=plain,
            balanced=balanced,
            names=frozen.blended(names, encoder),
            question_first=first,
            state_first=state_first,
            shortlist=shortlist,
            auto=balanced if traits.trained else auto.Auto(state_first, first, shortlist),
        )
        if not traits.trained:
            self._frozen["auto"] = frozen.Auto(
                plain, balanced, names, encoder, traits.parameters, traits.context_tokens
            )
        if traits.layers:
            self.sources["head"] = LastState(plain.tokenizer, traits.layers)
            self.sources["state_taps"] = StateTaps(plain.tokenizer, traits.layers)
            self.sources["question_taps"] = QuestionTaps(names, traits.layers)

    def far_past(self, state: str, limit: int) -> int | None:
        """At least how many tokens it has, if that is far past the limit."""
        if self.own:
            return self.own.tokenizer.far_past(state, limit)
        return far_past(state, limit, lambda part: sum(p.prompt.length for p in self._encode(part)))

    def probe(self) -> list[Pass]:
        """Passes that a sound engine can run. The encoder's text is new, to miss its cache."""
        return [Pass(self.own.probe)] if self.own else self._encode(uuid.uuid4().hex)

    def _encode(self, text: str) -> list[Pass]:
        return passes_of(self.encoder.windows(text)) if self.encoder else []

    def as_fits_name_it(self, name: str) -> Readout:
        return self._frozen.get(name) or self[name]

    def with_encoder(self, digest: str | None) -> "Readouts":
        """With the encoder of this digest, or with none. For an unknown digest, these readouts."""
        return self._by_encoder.get(digest, self)

    def identity(self, readout: str) -> list[object]:
        """With this readout for unfitted questions. A batch resumes only if it is unchanged."""
        if not self.own:
            return [PROMPT_FORMAT_VERSION, self.encoder and self.encoder.digest]
        only_letters = self.traits.trained or frozen.reads_only_letters(self.traits.parameters)
        choices: list[object] = [only_letters, self.encoder and self.encoder.digest]
        if isinstance(self[readout], auto.Auto):
            choices.append(auto.VERSION)
        digests = [self.own.digest, self.own.tokenizer.vocabulary_digest]
        return [PROMPT_FORMAT_VERSION, self.own.probe.token_ids, *digests, *choices]
