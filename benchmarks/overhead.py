"""What a request costs outside the engine: HTTP, the bridge, gRPC and prompt building."""

import statistics
import time
from collections.abc import Sequence

import aiohttp
from prometheus_client import CollectorRegistry

from scorer_service.access.gate import Gate
from scorer_service.access.key_file import new_key
from scorer_service.cli.listeners import bridging
from scorer_service.client.channel import Channel
from scorer_service.engine.contract import Prompt, PromptResult, Trace
from scorer_service.fits.fit import Basis
from scorer_service.judging.budget import TokenLimits
from scorer_service.judging.catalogue import ModelTraits, Readouts
from scorer_service.judging.readouts.plain import Plain
from scorer_service.rpc.server import serving
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.served_model import ServedModel
from scorer_service.settings import Settings


class InstantEngine:
    layers = 0

    async def score(
        self, prompts: Sequence[Prompt], namespace: str, trace: Trace | None = None
    ) -> list[PromptResult]:
        return [PromptResult((-9.0,) * len(prompt.labels)) for prompt in prompts]

    async def aclose(self) -> None:
        """Nothing to stop."""


async def overhead_seconds(plain: Plain, bodies: Sequence[object]) -> float:
    evaluator = Evaluator(
        Readouts(plain, ModelTraits()), InstantEngine(), TokenLimits(2**15, 2**20)
    )
    basis = Basis("", None, None, "", 1)
    key, times = new_key(), []
    model = ServedModel("default", (), "", evaluator, basis, "", queue_tokens=2**20)
    settings, registry = Settings.model_construct(port=0, grpc_port=0), CollectorRegistry()
    async with (
        serving(model, Gate(key), settings, registry) as scorer,
        bridging(settings, Channel(scorer.local_target, 60), registry, alone=False) as port,
        aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"}) as session,
    ):
        for body in bodies:
            start = time.perf_counter()
            url = f"http://127.0.0.1:{port}/v1/systemone"
            async with session.post(url, json=body, raise_for_status=True) as response:
                await response.read()
            times.append(time.perf_counter() - start)
    return statistics.median(times)
