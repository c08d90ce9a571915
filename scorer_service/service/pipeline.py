"""From a request in any form to its answers. The cheapest refusals come first."""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Protocol, TypeVar

from scorer_service import tracing
from scorer_service.access.gate import Gate
from scorer_service.access.keys import Key, digest_of
from scorer_service.access.ledger import Charge
from scorer_service.engine.contract import Trace
from scorer_service.errors import SCAN_DEADLINE_ADVICE, Reason, ScorerError
from scorer_service.intake.allowance import Allowance
from scorer_service.intake.limits import SMALL_REQUEST_BYTES
from scorer_service.intake.line import LinesByKey
from scorer_service.intake.turns import Steps, Turns
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Request
from scorer_service.service.call import Call
from scorer_service.service.plan import Plan
from scorer_service.service.readiness import Readiness
from scorer_service.service.scan import Scan
from scorer_service.service.served_model import ServedModel
from scorer_service.settings import Settings

Response = TypeVar("Response")

# What even the smallest request occupies while it waits.
REQUEST_OVERHEAD_BYTES = 4096
# With no answer for this long, a caller who gives up may have met an engine that hangs.
SILENCE_S = 10
STALLED_SCAN_ADVICE = "The scan did not advance in that time; it may need a higher SCORER_TIMEOUT_S"
TRACED = ("queue_s", "compute_s", "computed_tokens", "cached_tokens")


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
        self._gate, self.refund = gate, gate.refund
        self._timeout_s = settings.timeout_s
        self.queued_bytes = Allowance(settings.queue_bytes, "bytes")
        queue_tokens = settings.queue_tokens or model.queue_tokens
        self.queued_tokens = Allowance(queue_tokens, "tokens")
        self.bulk_tokens = LinesByKey(queue_tokens // 2)  # Apart, so it never fills the queue.
        self._small, self._large = Turns(), Turns()
        self._answered_at = self._bulk_answered_at = time.monotonic()
        self._asked = Counter[tuple[int, int]]()  # The questions that admitted requests begin with.
        # The scans on streams, each with the tokens that it was last seen to have computed.
        self._scans: dict[int, tuple[Trace, int]] = {}

    async def authenticate(self, call: Call) -> Key:
        """A step of its own, so that a request with a wrong key need never be received."""
        key = await self._gate.authenticate(call.authorization)
        call.key_name = key.name
        return key

    async def answer(self, submission: Submission[Response], key: Key, call: Call) -> Response:
        """Refuses at once what it has no room for."""
        self._authorise(submission.model, key)
        with self.readiness.working(), self.queued_bytes.share(key.id) as hold_bytes:
            hold_bytes(submission.size_bytes + REQUEST_OVERHEAD_BYTES)
            async with self._deadline(self._timeout_s, call), self._gate.counting(key):
                plan = await self._plan(submission, key, call)
                with (
                    self._new_tokens(plan, key) as tokens,
                    self.queued_tokens.share(key.id) as hold,
                ):
                    hold(tokens)
                    return await self._score_and_settle(submission, plan, key, call)

    async def answer_in_bulk(
        self, submission: Submission[Response], key: Key, call: Call, admitted: Callable[[], None]
    ) -> Response:
        """Waits for the key's rate and for room, and then calls `admitted`."""
        self._authorise(submission.model, key)
        async with self._gate.counting(key, waits=True):
            plan = await self._plan(submission, key, call)
            with self._new_tokens(plan, key) as tokens:
                async with self.bulk_tokens.holding(key.id, tokens):
                    admitted()
                    with self.readiness.working():
                        async with self._bulk_deadline(call):
                            return await self._score_and_settle(submission, plan, key, call)

    @contextlib.asynccontextmanager
    async def _bulk_deadline(self, call: Call) -> AsyncIterator[None]:
        """It starts anew at each bulk answer and as a scan advances, since that is no fault."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if time.monotonic() >= self._bulk_answered_at + self._timeout_s:
                self._look_for_progress()
            left_s = self._bulk_answered_at + self._timeout_s - time.monotonic()
            # A server that stops cannot wait hours for a scan.
            if left_s > 0 and (self.readiness.serving or not call.scans):
                timer = loop.call_later(left_s, check)
            else:
                deadline.reschedule(loop.time())

        async with self._deadline(None, call) as deadline:
            timer = loop.call_later(self._timeout_s, check)
            if call.scans:
                self._scans[id(call)] = call.trace, 0
            try:
                yield
            finally:
                timer.cancel()
                self._scans.pop(id(call), None)
        self._bulk_answered_at = time.monotonic()

    def _look_for_progress(self) -> None:
        """On a slow device, one wave of a scan's parts can outlast the timeout."""
        for key, (trace, seen) in self._scans.items():
            if trace.computed_tokens > seen:
                self._scans[key] = trace, trace.computed_tokens
                self._bulk_answered_at = time.monotonic()

    @contextlib.asynccontextmanager
    async def _deadline(self, in_s: float | None, call: Call) -> AsyncIterator[asyncio.Timeout]:
        try:
            async with asyncio.timeout(in_s) as deadline:
                yield deadline
        except TimeoutError:
            self.readiness.doubt_engine()
            problem = f"the request was not answered within {self._timeout_s:g} seconds"
            if call.scans and in_s is None:
                self.readiness.require_serving()  # Then the caller sends it to another server.
                problem += f". {STALLED_SCAN_ADVICE}"
            elif call.scans:
                problem += f". {SCAN_DEADLINE_ADVICE}"
            raise ScorerError(Reason.DEADLINE_EXCEEDED, problem) from None

    def _authorise(self, name: str, key: Key) -> None:
        model = self.model
        if name not in ("", model.id, *model.aliases):
            problem = f"{name[:60]!r} is not served here; use {model.id!r}"
            raise ScorerError(Reason.UNKNOWN_MODEL, problem, "model")
        if not key.allows(model.id, name):
            problem = f"this key may use only {', '.join(key.models or ())}"
            raise ScorerError(Reason.PERMISSION_DENIED, problem, "model")

    async def _plan(self, submission: Submission[Response], key: Key, call: Call) -> Plan:
        def steps() -> Steps[Plan]:
            request, evaluator = submission.read(), self.model.evaluator
            call.scans = request.scan
            if request.scan:
                return (yield from Scan(evaluator, request).plan_in_steps())
            return (yield from evaluator.plan_in_steps(request))

        turns = self._large if submission.size_bytes > SMALL_REQUEST_BYTES else self._small
        with tracing.span("plan"):
            plan = await turns.run_in_steps(key.id, steps())
        call.input_tokens = plan.input_tokens
        return plan

    @contextlib.contextmanager
    def _new_tokens(self, plan: Plan, key: Key) -> Iterator[int]:
        """What it adds to the engine's work, given the questions that other requests begin with."""
        asked = [(key.id, question) for question in plan.question_tokens]
        new = sum(n for q, n in plan.question_tokens.items() if (key.id, q) not in self._asked)
        self._asked.update(asked)
        try:
            yield plan.distinct_tokens + new
        finally:
            for entry in asked:  # Counter's -= would pass over all requests' entries.
                if count := self._asked.pop(entry) - 1:
                    self._asked[entry] = count

    async def _score_and_settle(
        self, submission: Submission[Response], plan: Plan, key: Key, call: Call
    ) -> Response:
        charge = Charge(call.id, uuid.uuid4().hex, key.id, call.trace.request_id, plan.input_tokens)
        async with self._gate.reserving(key, charge):
            with tracing.span("engine") as attributes:
                answers = await self._score(plan, key, call)
                attributes |= {f"scorer.{name}": getattr(call.trace, name) for name in TRACED}
            response = submission.respond(self.model.id, plan, answers)
            await self._gate.settle(key, charge, lambda: submission.serialised(response))
        return response

    async def _score(self, plan: Plan, key: Key, call: Call) -> list[Answer]:
        namespace = digest_of(f"cache {key.digest}")  # It can leave the process, as a cache salt.

        def advanced() -> None:
            self._answered_at = self._bulk_answered_at = time.monotonic()

        try:
            if plan.scan:
                answers = await plan.scan(namespace, call.trace, advanced)
            else:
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
