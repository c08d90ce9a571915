"""`Scorer` for asyncio. See docs/python.md."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

from scorer_service.api.asking import Answers, Asking, Questions, State, require_many
from scorer_service.api.scanning import Scanning
from scorer_service.api.scorer import FitKeywords, Frame, settings_from
from scorer_service.api.session import Session
from scorer_service.api.sessions import Sessions
from scorer_service.errors import ScorerError

if TYPE_CHECKING:
    from scorer_service.api.frames_agreement import OnReport
    from scorer_service.api.workflows.evaluate import Evaluation
    from scorer_service.api.workflows.fit_results import FitResults

T = TypeVar("T")


class AsyncScorer:
    """Scorer's arguments and methods, for `async with`. Models load off the loop."""

    def __init__(
        self,
        model: str | None = None,
        *,
        target: str | None = None,
        api_key: str | None = None,
        **settings: Any,
    ) -> None:
        self._settings = settings_from(model, target, api_key, settings)
        self._opening: asyncio.Future[Sessions] | None = None

    async def __aenter__(self) -> Self:
        await self._sessions()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        if self._opening:
            await asyncio.to_thread((await self._sessions()).close)

    async def ask(
        self,
        state: State,
        questions: Questions,
        timeout_s: float | None = None,
        *,
        scan: bool = False,
        part_tokens: int | None = None,
    ) -> Answers:
        asking = Asking(questions, scan, part_tokens)
        request = asking.request(state)
        call = (await self._session(asking)).evaluate(request, timeout_s)
        with contextlib.suppress(ScorerError):
            await asyncio.wrap_future(call)
        return asking.answers_to(call)

    async def ask_many(
        self,
        states: Iterable[State] | AsyncIterable[State],
        questions: Questions,
        return_errors: bool = False,
        *,
        scan: bool = False,
        part_tokens: int | None = None,
    ) -> AsyncIterator[Any]:
        require_many(states)
        asking = Asking(questions, scan, part_tokens)
        requests = (asking.request_or_error(state) async for state in _as_async(states))
        session = await self._session(asking)
        async with contextlib.aclosing(session.when_done(requests)) as outcomes:
            async for outcome in outcomes:
                yield asking.answers_or_error(outcome.result(), return_errors)

    async def label(
        self,
        frame: Frame,
        questions: Questions,
        column: str | None = None,
        progress: bool = True,
        *,
        agreement: float | None = None,
        on_report: "OnReport | None" = None,
        scan: bool = False,
        part_tokens: int | None = None,
    ) -> Frame:
        from scorer_service.api.frames_agreement import labelling_for

        asking, settings = Asking(questions, scan, part_tokens), self._settings
        labelling = labelling_for(frame, asking, column, progress, settings, agreement, on_report)
        with labelling.running(await self._session(asking)) as work:
            ended = asyncio.wrap_future(work)
            try:
                await asyncio.shield(ended)
            except asyncio.CancelledError:
                labelling.stop()
                await asyncio.gather(ended, return_exceptions=True)
                raise
        return cast(Frame, labelling.result())

    async def fit(
        self,
        frame: Any,
        questions: Mapping[str, Any],
        column: str | None = None,
        **options: Unpack[FitKeywords],
    ) -> "FitResults":
        from scorer_service.api.workflows import fit_frame

        given = self._settings, frame, questions, column
        work = await asyncio.to_thread(fit_frame.fit, *given, **options)
        session = await asyncio.to_thread((await self._sessions()).with_language_model)
        return await asyncio.wrap_future(session.begin(work))

    async def sample(
        self,
        frame: Frame,
        questions: Mapping[str, Any],
        rows: int = 100,
        column: str | None = None,
        progress: bool = True,
    ) -> Frame:
        from scorer_service.api.workflows.sample import frame_sampling

        sampling = await asyncio.to_thread(
            frame_sampling, self._settings, frame, questions, rows, column, progress
        )
        session = await self._session(Asking(questions), expects_fits=False)
        await asyncio.wrap_future(session.begin(sampling.pick))
        return cast(Frame, sampling.picked_from(frame))

    async def evaluate(
        self,
        frame: Any,
        questions: Questions,
        column: str | None = None,
        *,
        precision: float = 0.9,
        recall: float | None = None,
        within: int = 0,
        corrected: bool = False,
        first_level: int | None = None,
        progress: bool = True,
        scan: bool = False,
        part_tokens: int | None = None,
    ) -> "Evaluation":
        from scorer_service.api.workflows.evaluate import evaluate_frame
        from scorer_service.quality.thresholds import Aim

        aim, stop = Aim(precision, recall, within), threading.Event()
        scanning = Scanning(scan, part_tokens)
        session = await self._session(Asking(questions))
        given = frame, questions, column, aim, first_level, corrected, progress, scanning
        try:
            return await asyncio.to_thread(evaluate_frame, session, *given, stop)
        finally:
            stop.set()

    async def _session(self, asking: Asking, expects_fits: bool = True) -> Session:
        if (sessions := await self._sessions()).settled:
            return sessions.current
        return await asyncio.to_thread(sessions.for_questions, asking.questions, expects_fits)

    async def _sessions(self) -> Sessions:
        self._opening = self._opening or asyncio.create_task(
            asyncio.to_thread(Sessions, self._settings)
        )
        return await asyncio.shield(self._opening)


async def _as_async(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
