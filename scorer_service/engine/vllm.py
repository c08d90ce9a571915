"""An Engine that sends token ids to a vLLM server, one prompt for each label prefix."""

import asyncio
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import aiohttp

from scorer_service.engine.contract import Prompt, PromptResult, TokenIds, Trace
from scorer_service.engine.job import Job, Lookup
from scorer_service.errors import Reason, ScorerError

MOST_IDS = 128  # vLLM's cap on logprob_token_ids.
CONNECT_TIMEOUT_S = 5
# vLLM closes an idle connection after five seconds.
IDLE_CONNECTION_S = 3
# vLLM writes minus infinity as this.
MINUS_INFINITY = -9999
# Rounding can lift a certain token's log-probability just above zero. Logits go far higher.
HIGHEST_LOG_PROB = 1e-3
COMPLETION = {
    "max_tokens": 1,
    "logprobs": 1,
    "return_tokens_as_token_ids": True,
    # Neutral sampling, so that the values are the model's own in either log-probability mode.
    "temperature": 1,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
}


class _Query(NamedTuple):
    token_ids: TokenIds
    wanted: list[int]
    lookup: Lookup


class VllmEngine:
    layers = 0

    def __init__(self, url: str, api_key: str | None, concurrency: int, model: str = "") -> None:
        """Connects on first use. `model` is the upstream's name for it."""
        self._url = url.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._concurrency = concurrency
        self._slots = asyncio.Semaphore(concurrency)
        self._session: aiohttp.ClientSession | None = None
        self.model = model

    async def score(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> list[PromptResult]:
        job, started = Job(prompts, namespace, trace), time.monotonic()
        queries, count = _queries(job), sum(map(len, job.lookups))

        async def work() -> None:
            for query in queries:
                async with self._slots:  # First come, first served, so requests take turns.
                    await self._ask(query, job)

        try:
            async with asyncio.TaskGroup() as group:  # A failure or a cancellation stops them all.
                for _ in range(min(count, self._concurrency)):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            job.trace.compute_s += time.monotonic() - started
        return job.results()

    async def aclose(self) -> None:
        if self._session:
            await self._session.close()

    async def call(self, path: str, body: object = None, request_id: str = "start") -> Any:
        """Get, or post a body. The reply's own text can quote a prompt, so no error holds it."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_CONNECTION_S),
            timeout=aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_S),
        )
        method = "GET" if body is None else "POST"
        headers = self._headers | {"X-Request-Id": f"{request_id}-{uuid.uuid4().hex[:12]}"}
        try:
            async with self._session.request(
                method, self._url + path, json=body, headers=headers, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise _refused(response.status)
                return json.loads(await response.read())
        except aiohttp.ClientConnectionError:
            raise ScorerError(
                Reason.UNAVAILABLE, "vLLM cannot be reached", retry_after_s=1
            ) from None
        except (aiohttp.ClientError, ValueError):
            raise ScorerError(Reason.ENGINE_FAILURE, "vLLM's reply is not whole JSON") from None

    async def _ask(self, query: _Query, job: Job) -> None:
        body = COMPLETION | {
            "model": self.model,
            "prompt": query.token_ids,
            "logprob_token_ids": query.wanted,
            "cache_salt": job.namespace,
        }
        reply = await self.call("/v1/completions", body, job.trace.request_id)
        try:
            values = reply["choices"][0]["logprobs"]["top_logprobs"][0]
            found = {token: values[f"token_id:{token}"] for token in query.wanted}
        except (LookupError, TypeError):
            problem = "vLLM's reply lacks a requested token; it must support logprob_token_ids"
            raise ScorerError(Reason.ENGINE_FAILURE, problem) from None
        if not all(map(_is_log_prob, found.values())):
            problem = "vLLM gave a value that is not a finite log-probability"
            raise ScorerError(Reason.ENGINE_FAILURE, problem)
        query.lookup.log_probs |= found
        job.trace.computed_tokens += len(query.token_ids)


def _queries(job: Job) -> Iterator[_Query]:
    """Made one by one, as each holds a copy of its prompt."""
    for prompt, lookups in zip(job.prompts, job.lookups, strict=True):
        for prefix, lookup in lookups.items():
            for start in range(0, len(lookup.next_tokens), MOST_IDS):
                yield _Query(
                    prompt.token_ids + prefix, lookup.next_tokens[start:][:MOST_IDS], lookup
                )


def _is_log_prob(value: Any) -> bool:
    return type(value) in (int, float) and MINUS_INFINITY < value <= HIGHEST_LOG_PROB


def _refused(status: int) -> ScorerError:
    problem = f"vLLM answered with status {status}"
    if status in (429, 502, 503):
        return ScorerError(Reason.UNAVAILABLE, problem, retry_after_s=1)
    return ScorerError(
        Reason.DEADLINE_EXCEEDED if status == 504 else Reason.ENGINE_FAILURE, problem
    )
