"""The calls of ScorerService."""

import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Request
from scorer_service.rpc.requests import read_request
from scorer_service.rpc.responses import as_asked, evaluate_response, models_response
from scorer_service.service.call import Call
from scorer_service.service.pipeline import Pipeline
from scorer_service.service.plan import Plan
from scorer_service.v1 import scorer_pb2 as pb

# Reads the request message, so that one with a wrong key need never be read.
Receive = Callable[[], Awaitable[Any]]


class MessageSubmission:
    def __init__(self, message: pb.EvaluateRequest) -> None:
        self._message = message
        self.model, self.size_bytes = message.model, message.ByteSize()

    def read(self) -> Request:
        return read_request(self._message)

    def respond(self, model_id: str, plan: Plan, answers: Sequence[Answer]) -> pb.EvaluateResponse:
        self._planned = plan.questions
        return evaluate_response(self._message, model_id, plan, answers)

    def serialised(self, response: pb.EvaluateResponse) -> tuple[bytes, bytes]:
        """A classifier's question is written out, so that an export can be labelled and fitted."""
        request = copy.deepcopy(self._message)
        request.ClearField("questions")
        request.questions.extend(map(as_asked, self._message.questions, self._planned))
        return request.SerializeToString(), response.SerializeToString()


class Servicer:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    async def evaluate(self, receive: Receive, call: Call) -> pb.EvaluateResponse:
        key = await self._pipeline.authenticate(call)
        message = await receive()
        call.questions = len(message.questions)
        return await self._pipeline.answer(MessageSubmission(message), key, call)

    async def models(self, receive: Receive, call: Call) -> pb.ModelsResponse:
        key, model = await self._pipeline.authenticate(call), self._pipeline.model
        response = models_response(model, (await receive()).with_questions)
        if not key.allows(model.id, *model.aliases):
            response.ClearField("models")
        return response

    async def health(self, receive: Receive, call: Call) -> pb.HealthResponse:
        await receive()
        pipeline = self._pipeline
        return pb.HealthResponse(serving=pipeline.readiness.serving, model=pipeline.model.id)
