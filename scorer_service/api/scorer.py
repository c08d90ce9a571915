"""`Scorer` and its asyncio twin. See docs/python.md."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from scorer_service.api.asking import Answers, Asking, Questions, State
from scorer_service.api.session import Session
from scorer_service.client.patience import Outcome
from scorer_service.errors import ScorerError, SetupError
from scorer_service.intake.limits import STREAM_WINDOW
from scorer_service.settings import Settings, load_settings
from scorer_service.v1 import scorer_pb2 as pb

Frame = TypeVar("Frame")


class Scorer:
    """Asks the server at `target`, or else loads `model` into this process.

    Any other setting is a keyword, such as `fits="fits"`. One that is left out comes from the
    environment, as for the commands.
    """

    def __init__(
        self,
        model: str | None = None,
        *,
        target: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        self.session = Session(_settings(model, target, api_key, settings))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.session.close()

    def ask(self, state: State, questions: Questions, timeout_s: float | None = None) -> Answers:
        """Answers by question id. It tries again while the server is busy, until the deadline."""
        asking = Asking(questions)
        call = self.session.evaluate(asking.request(state), timeout_s)
        try:
            return asking.answers(_outcome(call))
        finally:
            call.cancel()

    def ask_many(
        self, states: Iterable[State], questions: Questions, return_errors: bool = False
    ) -> Iterator[Any]:
        """Each state's answers, in order, over one stream. It takes states only as it needs them.

        With `return_errors`, a state that fails yields its ScorerError instead of raising it.
        """
        asking = _for_many(states, questions)
        outcomes = self.session.in_order(map(asking.request_or_error, states))
        return (_answers(asking, outcome, return_errors) for outcome in outcomes)

    def label(
        self, frame: Frame, questions: Questions, column: str | None = None, progress: bool = True
    ) -> Frame:
        """A pandas or polars frame with the columns of `scorer batch` added."""
        from scorer_service.api.frames import label

        return label(self.session, frame, Asking(questions), column, progress)


class AsyncScorer:
    """Scorer's arguments and methods, for `async with`. A model loads on entry, off the loop."""

    def __init__(
        self,
        model: str | None = None,
        *,
        target: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        self._settings = _settings(model, target, api_key, settings)
        self._opening: asyncio.Future[Session] | None = None

    async def __aenter__(self) -> Self:
        await self._session()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._opening:
            await asyncio.to_thread((await self._session()).close)

    async def ask(
        self, state: State, questions: Questions, timeout_s: float | None = None
    ) -> Answers:
        asking = Asking(questions)
        call = (await self._session()).evaluate(asking.request(state), timeout_s)
        with contextlib.suppress(ScorerError):
            await asyncio.wrap_future(call)
        return asking.answers(_outcome(call))

    async def ask_many(
        self,
        states: Iterable[State] | AsyncIterable[State],
        questions: Questions,
        return_errors: bool = False,
    ) -> AsyncIterator[Any]:
        asking, pending = _for_many(states, questions), deque[Future[Outcome]]()

        async def first() -> Answers | ScorerError:
            return _answers(asking, await asyncio.wrap_future(pending.popleft()), return_errors)

        with (await self._session()).stream() as send:
            async for state in states if isinstance(states, AsyncIterable) else _as_async(states):
                pending.append(send(asking.request_or_error(state)))
                while pending and (len(pending) == STREAM_WINDOW or pending[0].done()):
                    yield await first()
            while pending:
                yield await first()

    async def label(
        self, frame: Frame, questions: Questions, column: str | None = None, progress: bool = True
    ) -> Frame:
        from scorer_service.api.frames import label

        session = await self._session()
        return await asyncio.to_thread(label, session, frame, Asking(questions), column, progress)

    async def _session(self) -> Session:
        self._opening = self._opening or asyncio.create_task(
            asyncio.to_thread(Session, self._settings)
        )
        return await asyncio.shield(self._opening)


def _settings(
    model: str | None, target: str | None, key: str | None, more: dict[str, Any]
) -> Settings:
    if model and target:
        raise SetupError("pass model to load one here, or target to ask a server, not both")
    if unknown := more.keys() - Settings.model_fields.keys():
        raise SetupError(f"there is no setting {min(unknown)!r}")
    return load_settings(model=model and str(model), target=target, SCORER_API_KEY=key, **more)


def _for_many(states: object, questions: Questions) -> Asking:
    if isinstance(states, str | dict):
        raise TypeError("ask_many takes many states, such as a list; for one, use ask")
    return Asking(questions)


def _outcome(call: Future[pb.EvaluateResponse]) -> Outcome:
    try:
        return call.result()
    except ScorerError as error:
        return error


def _answers(asking: Asking, outcome: Outcome, return_errors: bool) -> Answers | ScorerError:
    try:
        return asking.answers(outcome)
    except ScorerError as error:
        if return_errors:
            return error
        raise


async def _as_async(states: Iterable[State]) -> AsyncIterator[State]:
    for state in states:
        yield state
