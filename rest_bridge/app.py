"""The routes, and what every response has in common."""

import math
import re
import time
import uuid
from collections.abc import Callable
from typing import TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client.aiohttp import make_aiohttp_handler

from rest_bridge import pages
from rest_bridge.body import read_body
from rest_bridge.compression import decompress
from rest_bridge.fit_headers import fit_headers
from rest_bridge.listener import logger
from rest_bridge.telemetry import Reporter
from scorer_service import tracing
from scorer_service.client.channel import Channel, Metadata
from scorer_service.errors import Reason, ScorerError
from scorer_service.formats import classify, decisions, openai_decisions, system_one
from scorer_service.formats.json_bodies import Format, located, parse_json
from scorer_service.intake.allowance import Allowance
from scorer_service.intake.collector import without_collecting
from scorer_service.intake.limits import MAX_REQUEST_BYTES, SMALL_REQUEST_BYTES
from scorer_service.intake.turns import Turns

T = TypeVar("T")

FORMATS: dict[str, Format] = {
    "/v1/systemone": system_one,
    "/v1/decisions": decisions,
    "/openai/v1/decisions": openai_decisions,
    "/v1/classify": classify,
}
REQUEST_ID = web.RequestKey("request_id", str)
FORWARDED = web.RequestKey("forwarded", bool)
# For the proxy between bridge and scorer; see deploy/envoy.yaml.
PASSED_HEADERS = ("x-scorer-affinity", "x-scorer-call", *tracing.HEADERS)
MAX_HELD_BYTES = 16 * MAX_REQUEST_BYTES  # Of bodies that are not small.
CLIENT_LEFT = 499


def make_app(
    channel: Channel, reporter: Reporter, upload_timeout_s: float, grpc_port: str
) -> web.Application:
    bridge = _Bridge(channel, reporter, upload_timeout_s)
    app = web.Application(middlewares=[bridge.respond])
    app.add_routes(web.post(path, bridge.evaluate) for path in FORMATS)
    app.router.add_get("/v1/models", bridge.models)
    app.router.add_get("/v1/classifiers", bridge.classifiers)
    app.router.add_get("/health", bridge.health)
    app.router.add_get("/metrics", make_aiohttp_handler(reporter.registry))
    app.add_routes(pages.routes(FORMATS, grpc_port))
    return app


class _Bridge:
    def __init__(self, channel: Channel, reporter: Reporter, upload_timeout_s: float) -> None:
        self._channel = channel
        self._reporter = reporter
        self._upload_timeout_s = upload_timeout_s
        self._large_bodies = Allowance(MAX_HELD_BYTES, "bytes")
        self._turns = Turns()

    async def evaluate(self, request: web.Request) -> web.Response:
        with tracing.span(f"POST {request.path}", request.headers) as attributes:
            attributes["scorer.request_id"] = request[REQUEST_ID]
            return await self._evaluate(request)

    async def _evaluate(self, request: web.Request) -> web.Response:
        format_, metadata = FORMATS[request.path], _metadata(request)
        room = SMALL_REQUEST_BYTES
        # As the scorer reads it, so that one key cannot pass for several.
        key = request.headers["authorization"].partition(" ")[2].strip()

        async def run(job: Callable[[], T]) -> T:
            if room > SMALL_REQUEST_BYTES:
                return await self._turns.run(key, job)
            return without_collecting(job)

        with self._large_bodies.share(key) as hold:

            async def make_room(size: int) -> None:
                nonlocal room
                if size > room:
                    if room == SMALL_REQUEST_BYTES:  # A large body needs a key first.
                        await self._channel.models(metadata)
                    hold(room := size)

            try:
                sent, encoding = await read_body(request, self._upload_timeout_s, make_room)
                data = await run(lambda: decompress(sent, encoding, MAX_REQUEST_BYTES + 1))
                await make_room(len(data))
                message = await run(lambda: format_.to_rpc(parse_json(data)))
            except ScorerError as refusal:
                if refusal.reason in ("INVALID_REQUEST", "REQUEST_TOO_LARGE"):
                    await self._refuse_wrong_key(metadata)
                raise
            request[FORWARDED] = True
            with located(format_, message):
                answered = await self._channel.evaluate(message, metadata)
            # Parsed anew: while it waited, the parsed body could take 40 times its size.
            response = await run(lambda: format_.from_rpc(parse_json(data), answered))
        return web.json_response(text=response.model_dump_json(), headers=fit_headers(answered))

    async def models(self, request: web.Request) -> web.Response:
        response = await self._channel.models(_metadata(request))
        models = [
            {"name": m.id, "description": m.description, "release_date": m.release_date}
            for m in response.models
        ]
        return web.json_response({"models": models})

    async def classifiers(self, request: web.Request) -> web.Response:
        response = await self._channel.models(_metadata(request), with_questions=True)
        listed = {
            fit.name: {
                "version": fit.version,
                "question": system_one.question_as_json(fit.question),
            }
            for model in response.models
            for fit in model.fits
            if fit.HasField("question")
        }
        return web.json_response({"classifiers": listed})

    async def health(self, request: web.Request) -> web.Response:
        health = await self._channel.health()
        if not health.serving:
            raise ScorerError(Reason.UNAVAILABLE, "the scorer is not serving", retry_after_s=1)
        return web.json_response({"status": "ok", "model": health.model})

    @web.middleware
    async def respond(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-Request-Id", "")
        request_id = given if re.fullmatch(r"[A-Za-z0-9._:-]{1,128}", given) else uuid.uuid4().hex
        request[REQUEST_ID] = request_id
        started, status, reason = time.monotonic(), CLIENT_LEFT, "CANCELLED"
        try:
            response = await handler(request)
            status, reason = response.status, "OK"
        except Exception as error:
            refusal = _as_refusal(error, request_id)
            response = _error(request, refusal)
            status, reason = response.status, refusal.reason
            if isinstance(error, web.HTTPMethodNotAllowed):
                response.headers["Allow"] = error.headers["Allow"]
        finally:
            if request.path in FORMATS:
                outcome = status, reason, request.get(FORWARDED, False)
                self._reporter.report(
                    request_id, request.path, *outcome, time.monotonic() - started
                )
        response.headers["X-Request-Id"] = response.headers["X-TypeSafe-Request-Id"] = request_id
        return response

    async def _refuse_wrong_key(self, metadata: Metadata) -> None:
        """A wrong key outranks a wrong body, and only the scorer knows the keys."""
        try:
            await self._channel.models(metadata)
        except ScorerError as refusal:
            if refusal.reason == "UNAUTHENTICATED":
                raise


def _metadata(request: web.Request) -> Metadata:
    # gRPC cannot send other characters, and no key has them.
    headers = {
        name: request.headers[name]
        for name in ("authorization", *PASSED_HEADERS)
        if re.fullmatch(r"[ -~]{1,1024}", request.headers.get(name, ""))
    }
    if "authorization" not in headers:
        message = "the key is missing or wrong; send it as 'Authorization: Bearer <key>'"
        raise ScorerError(Reason.UNAUTHENTICATED, message)
    return *(headers | tracing.onward_headers()).items(), ("x-request-id", request[REQUEST_ID])


def _as_refusal(error: Exception, request_id: str) -> ScorerError:
    if isinstance(error, ScorerError):
        return error
    if isinstance(error, web.HTTPMethodNotAllowed):
        return ScorerError("WRONG_METHOD", f"this path takes {error.headers['Allow']}")
    if isinstance(error, web.HTTPNotFound):
        return ScorerError("NO_ROUTE", f"no such path; post to {' or '.join(FORMATS)}")
    logger.error("the bridge failed on request %s", request_id, exc_info=error)
    return ScorerError(Reason.INTERNAL, "the bridge failed; see its log")


def _error(request: web.Request, refusal: ScorerError) -> web.Response:
    format_ = FORMATS.get(request.path, system_one)
    status = format_.STATUSES[refusal.reason]
    response = web.json_response(format_.error_body(refusal, status), status=status)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    if status == 408:
        response.force_close()
    if refusal.retry_after_s is not None:
        response.headers["Retry-After"] = str(math.ceil(refusal.retry_after_s))
    return response
