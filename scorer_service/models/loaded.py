"""A language model that is ready to serve, on a local or a remote engine."""

from typing import Any, NamedTuple

from scorer_service.engine.contract import Engine
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Basis
from scorer_service.judging.catalogue import Readouts
from scorer_service.judging.readouts.plain import Plain
from scorer_service.judging.readouts.template.readout import Template
from scorer_service.judging.wording import PROMPT_FORMAT_VERSION
from scorer_service.models import checkpoint
from scorer_service.models.source import ModelSource
from scorer_service.settings import Settings

MOST_QUEUE_TOKENS = 2**18


class LoadedModel(NamedTuple):
    source: ModelSource
    readouts: Readouts
    engine: Engine
    basis: Basis
    engine_digest: str
    queue_tokens: int
    description: str


def tokenizer_of(source: ModelSource, settings: Settings) -> Any:
    tokenizer = checkpoint.load_tokenizer(source.checkpoint, source.revision)
    if source.adds_tokens_to(tokenizer):
        tokenizer = checkpoint.load_tokenizer(str(source.adapter))
    if path := settings.chat_template:
        try:
            tokenizer.chat_template = path.read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise SetupError(
                f"SCORER_CHAT_TEMPLATE must name a Jinja file in UTF-8: {error}"
            ) from None
    return tokenizer


def basis_of(source: ModelSource, weights: str | None, own: Plain | Template) -> Basis:
    template, adapter = own.digest, source.adapter_digest()
    return Basis(source.name, weights, adapter, template, PROMPT_FORMAT_VERSION)
