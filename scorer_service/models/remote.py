"""Finds the model on a vLLM server, and checks that it reads token ids as our tokenizer does."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from scorer_service.engine.contract import Prompt
from scorer_service.engine.vllm import VllmEngine
from scorer_service.errors import ScorerError, SetupError
from scorer_service.models.source import same_checkpoint
from scorer_service.settings import Settings

T = TypeVar("T")

CHECK_TIMEOUT_S = 60
SAMPLED_TOKENS = 200


class RemoteModel(BaseModel):
    id: str
    root: str | None = None  # What vLLM loaded. The id can be any name that it was given.
    max_model_len: int = Field(gt=1)

    @property
    def checkpoint(self) -> str:
        return self.root or self.id


class _Listing(BaseModel):
    data: list[dict[str, Any]] = Field(min_length=1)


class _Tokenised(BaseModel):
    tokens: list[int]


def engine_for(settings: Settings, model: str = "") -> VllmEngine:
    if not settings.vllm_url:
        raise SetupError("SCORER_ENGINE=vllm needs SCORER_VLLM_URL, such as http://127.0.0.1:8001")
    key = settings.vllm_api_key.get_secret_value() if settings.vllm_api_key else None
    if key and settings.vllm_url.username:
        raise SetupError("give vLLM either SCORER_VLLM_API_KEY or a user in its URL, not both")
    return VllmEngine(str(settings.vllm_url), key, settings.vllm_concurrency, model)


def find_remote_model(settings: Settings) -> RemoteModel:
    """vLLM lists its base model first."""

    async def find(engine: VllmEngine) -> RemoteModel:
        listing = _Listing.model_validate(await engine.call("/v1/models"))
        return RemoteModel.model_validate(listing.data[0])

    remote = _checked(engine_for(settings), find)
    if settings.model and not same_checkpoint(remote.checkpoint, settings.model):
        raise SetupError(f"vLLM serves {remote.checkpoint}, but SCORER_MODEL is {settings.model}")
    return remote


def check_tokens(settings: Settings, remote: RemoteModel, tokenizer: Any) -> None:
    """On tokens from all over the vocabulary, the control tokens among them."""
    spread = list(range(0, len(tokenizer), len(tokenizer) // SAMPLED_TOKENS + 1))
    text = tokenizer.decode([*tokenizer.all_special_ids, *spread]) + " Yes No A Z 254"

    async def check(engine: VllmEngine) -> None:
        body = {"model": remote.id, "prompt": text, "add_special_tokens": False}
        theirs = _Tokenised.model_validate(await engine.call("/tokenize", body)).tokens
        if theirs != tokenizer.encode(text, add_special_tokens=False):
            raise SetupError(f"vLLM's tokenizer is not that of {tokenizer.name_or_path}")
        # No list of the likeliest tokens would hold all of these.
        await engine.score([Prompt((), tuple(theirs[:4]), tuple((t,) for t in spread))], "probe")

    _checked(engine_for(settings, remote.id), check)


def _checked(engine: VllmEngine, step: Callable[[VllmEngine], Awaitable[T]]) -> T:
    async def run() -> T:
        async with contextlib.aclosing(engine), asyncio.timeout(CHECK_TIMEOUT_S):
            return await step(engine)

    try:
        with ThreadPoolExecutor(1) as thread:  # This one may run an event loop, as in a notebook.
            return thread.submit(asyncio.run, run()).result()
    except ScorerError as error:
        problem = str(error)
    except TimeoutError:
        problem = f"vLLM did not answer within {CHECK_TIMEOUT_S} seconds"
    except ValidationError:
        problem = "the server does not answer as vLLM does"
    raise SetupError(f"{problem}. Check SCORER_VLLM_URL and SCORER_VLLM_API_KEY")
