"""The three calls of ScorerService."""

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from scorer_parsing.turns import Turns
from scorer_service.access.gate import Gate
from scorer_service.access.keys import Key, digest_of
from scorer_service.access.ledger import Charge
from scorer_service.errors import Reason, ScorerError
from scorer_service.judging.answers import Answer
from scorer_service.judging.evaluator import Plan
from scorer_service.judging.readouts import Readout
from scorer_service.rpc.admission import Allowance
from scorer_service.rpc.call import Call
from scorer_service.rpc.readiness import Readiness
from scorer_service.rpc.requests import read_readout, read_request
from scorer_service.rpc.responses import evaluate_response, models_response
from scorer_service.rpc.telemetry import LOW_LABEL_MASS
from scorer_service.served_model import ServedModel
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

# What even the smallest request occupies while it waits.
REQUEST_OVERHEAD_BYTES = 4096
# Larger requests are read and tokenised on a thread of their own, so small ones pass them.
SMALL_REQUEST_BYTES = 2**15
# With no answer for this long, a caller who gives up may have met an engine that hangs.
SILENCE_S = 10

# Reads the request message, so that one with a wrong key need never be read.
Receive = Callable[[], Awaitable[Any]]


class Servicer:
    def __init__(
        self, model: ServedModel, gate: Gate, readiness: Readiness, settings: Settings
    ) -> None:
        self._model = model
        self._gate = gate
        self._readiness = readiness
        self._timeout_s = settings.timeout_s
        self.queued_bytes = Allowance(settings.queue_bytes, "bytes")
        self.queued_tokens = Allowance(settings.queue_tokens or model.queue_tokens, "tokens")
        self._small, self._large = Turns(), Turns()
        self._answered_at = time.monotonic()

    async def evaluate(self, receive: Receive, call: Call) -> pb.EvaluateResponse:
        """The cheapest refusals come first."""
        key = await self._gate.authenticate(call.authorization)
        call.key_name = key.name
        request = await receive()
        call.questions = len(request.questions)
        self._check_model(request.model, key)
        size = request.ByteSize() + REQUEST_OVERHEAD_BYTES
        with self._readiness.working(), self.queued_bytes.holding(size, key.id):
            try:
                async with asyncio.timeout(self._timeout_s), self._gate.counting(key):
                    return await self._answer(request, key, call)
            except TimeoutError:
                self._readiness.doubt_engine()
                problem = f"the request was not answered within {self._timeout_s:g} seconds"
                raise ScorerError(Reason.DEADLINE_EXCEEDED, problem) from None

    async def models(self, receive: Receive, call: Call) -> pb.ModelsResponse:
        key = await self._gate.authenticate(call.authorization)
        await receive()
        response = models_response(self._model)
        if not key.allows(self._model.id, *self._model.aliases):
            response.ClearField("models")
        return response

    async def health(self, receive: Receive, call: Call) -> pb.HealthResponse:
        await receive()
        return pb.HealthResponse(serving=self._readiness.serving, model=self._model.id)

    def _check_model(self, name: str, key: Key) -> None:
        model = self._model
        if name not in ("", model.id, *model.aliases):
            problem = f"{name[:60]!r} is not served here; use {model.id!r}"
            raise ScorerError(Reason.UNKNOWN_MODEL, problem, "model")
        if not key.allows(model.id, name):
            problem = f"this key may use only {', '.join(key.models or ())}"
            raise ScorerError(Reason.PERMISSION_DENIED, problem, "model")

    async def _answer(
        self, request: pb.EvaluateRequest, key: Key, call: Call
    ) -> pb.EvaluateResponse:
        turns = self._large if request.ByteSize() > SMALL_REQUEST_BYTES else self._small
        plan = await turns.run(
            key.id, lambda: self._model.evaluator.plan(read_request(request), read_readout(request))
        )
        call.input_tokens = plan.input_tokens
        charge = Charge(call.id, uuid.uuid4().hex, key.id, call.trace.request_id, plan.input_tokens)
        with self.queued_tokens.holding(plan.distinct_tokens, key.id):
            async with self._gate.reserving(key, charge):
                answers = await self._score(plan, key, call)
                response = evaluate_response(request, self._model.id, plan, answers)
                await self._gate.settle(key, charge, request, response)
        return response

    async def _score(self, plan: Plan, key: Key, call: Call) -> list[Answer]:
        namespace = digest_of(f"cache {key.digest}")  # It can leave the process, as a cache salt.
        try:
            answers = await self._model.evaluator.score(plan, namespace, call.trace)
        except Exception:
            self._readiness.doubt_engine()
            raise
        except asyncio.CancelledError:
            if time.monotonic() - self._answered_at > SILENCE_S:
                self._readiness.doubt_engine()
            raise
        self._answered_at = time.monotonic()
        call.low_mass_answers = sum(
            answer.label_mass < LOW_LABEL_MASS
            for item, answer in zip(plan.questions, answers, strict=True)
            if item.readout is not Readout.HEAD  # A head does not read the labels.
        )
        return answers
