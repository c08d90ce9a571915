"""From a request in any form to its answers. The cheapest refusals come first."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

from scorer_service.access.gate import Gate
from scorer_service.access.keys import Key, digest_of
from scorer_service.access.ledger import Charge
from scorer_service.errors import Reason, ScorerError
from scorer_service.intake.allowance import Allowance
from scorer_service.intake.limits import SMALL_REQUEST_BYTES
from scorer_service.intake.turns import Turns
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Request
from scorer_service.service.call import Call
from scorer_service.service.plan import Plan
from scorer_service.service.readiness import Readiness
from scorer_service.service.served_model import ServedModel
from scorer_service.settings import Settings

Response = TypeVar("Response")

# What even the smallest request occupies while it waits.
REQUEST_OVERHEAD_BYTES = 4096
# With no answer for this long, a caller who gives up may have met an engine that hangs.
SILENCE_S = 10


class Submission(Protocol[Response]):
    """A request as its transport holds it."""

    model: str
    size_bytes: int

    def read(self) -> Request:
        """Check it. This can be slow, so it runs off the event loop."""

    def respond(self, model_id: str, plan: Plan, answers: Sequence[Answer]) -> Response: ...

    def serialised(self, response: Response) -> tuple[bytes, bytes]:
        """The request and its response, for a recording."""


class Pipeline:
    def __init__(
        self, model: ServedModel, gate: Gate, readiness: Readiness, settings: Settings
    ) -> None:
        self.model = model
        self.readiness = readiness
        self._gate = gate
        self._timeout_s = settings.timeout_s
        self.queued_bytes = Allowance(settings.queue_bytes, "bytes")
        self.queued_tokens = Allowance(settings.queue_tokens or model.queue_tokens, "tokens")
        self._small, self._large = Turns(), Turns()
        self._answered_at = time.monotonic()
        self._asked = Counter[tuple[int, int]]()  # The questions that admitted requests begin with.

    async def authenticate(self, call: Call) -> Key:
        """A step of its own, so that a request with a wrong key need never be received."""
        key = await self._gate.authenticate(call.authorization)
        call.key_name = key.name
        return key

    async def answer(self, submission: Submission[Response], key: Key, call: Call) -> Response:
        self._authorise(submission.model, key)
        with self.readiness.working(), self.queued_bytes.share(key.id) as hold_bytes:
            hold_bytes(submission.size_bytes + REQUEST_OVERHEAD_BYTES)
            try:
                async with asyncio.timeout(self._timeout_s), self._gate.counting(key):
                    return await self._plan_and_score(submission, key, call)
            except TimeoutError:
                self.readiness.doubt_engine()
                problem = f"the request was not answered within {self._timeout_s:g} seconds"
                raise ScorerError(Reason.DEADLINE_EXCEEDED, problem) from None

    def _authorise(self, name: str, key: Key) -> None:
        model = self.model
        if name not in ("", model.id, *model.aliases):
            problem = f"{name[:60]!r} is not served here; use {model.id!r}"
            raise ScorerError(Reason.UNKNOWN_MODEL, problem, "model")
        if not key.allows(model.id, name):
            problem = f"this key may use only {', '.join(key.models or ())}"
            raise ScorerError(Reason.PERMISSION_DENIED, problem, "model")

    async def _plan_and_score(
        self, submission: Submission[Response], key: Key, call: Call
    ) -> Response:
        turns = self._large if submission.size_bytes > SMALL_REQUEST_BYTES else self._small
        plan = await turns.run(key.id, lambda: self.model.evaluator.plan(submission.read()))
        call.input_tokens = plan.input_tokens
        charge = Charge(call.id, uuid.uuid4().hex, key.id, call.trace.request_id, plan.input_tokens)
        with self._admitting(plan, key):
            async with self._gate.reserving(key, charge):
                answers = await self._score(plan, key, call)
                response = submission.respond(self.model.id, plan, answers)
                await self._gate.settle(key, charge, lambda: submission.serialised(response))
        return response

    @contextlib.contextmanager
    def _admitting(self, plan: Plan, key: Key) -> Iterator[None]:
        asked = Counter((key.id, question) for question in plan.question_tokens)
        new = (n for q, n in plan.question_tokens.items() if (key.id, q) not in self._asked)
        with self.queued_tokens.share(key.id) as hold:
            hold(plan.distinct_tokens + sum(new))
            self._asked += asked
            try:
                yield
            finally:
                self._asked -= asked

    async def _score(self, plan: Plan, key: Key, call: Call) -> list[Answer]:
        namespace = digest_of(f"cache {key.digest}")  # It can leave the process, as a cache salt.
        try:
            answers = await self.model.evaluator.score(plan, namespace, call.trace)
        except Exception:
            self.readiness.doubt_engine()
            raise
        except asyncio.CancelledError:
            if time.monotonic() - self._answered_at > SILENCE_S:
                self.readiness.doubt_engine()
            raise
        self._answered_at = time.monotonic()
        call.answers = list(zip(plan.questions, answers, strict=True))
        return answers
