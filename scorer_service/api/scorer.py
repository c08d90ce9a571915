"""`Scorer` and its asyncio twin. See docs/python.md."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, cast

from scorer_service.api.asking import Answers, Asking, Questions, State
from scorer_service.api.session import Session
from scorer_service.api.sessions import Sessions
from scorer_service.client.retries import Outcome
from scorer_service.errors import ScorerError, SetupError
from scorer_service.settings import Settings, load_settings
from scorer_service.v1 import scorer_pb2 as pb

if TYPE_CHECKING:
    from scorer_service.api.frames_agreement import OnReport
    from scorer_service.api.workflows.evaluate import Evaluation
    from scorer_service.api.workflows.fit_results import FitResults

Frame = TypeVar("Frame")
T = TypeVar("T")


class FitKeywords(TypedDict, total=False):
    name: str | None
    teach: int | None
    precision: float
    recall: float | None
    within: int
    live: bool
    corrected: bool
    first_level: int | None
    progress: bool


class Scorer:
    """Asks the server at `target`, or else loads `model` into this process.

    If `fits` has a classifier that needs no language model, that loads when a question needs it.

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
        self._sessions = Sessions(_settings(model, target, api_key, settings))

    @property
    def session(self) -> Session:
        return self._sessions.current

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sessions.close()

    def ask(self, state: State, questions: Questions, timeout_s: float | None = None) -> Answers:
        """Answers by question id. It tries again while the server is busy, until the deadline."""
        asking = Asking(questions)
        request = asking.request(state)
        call = self._sessions.for_questions(asking.questions).evaluate(request, timeout_s)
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
        session = self._sessions.for_questions(asking.questions)
        outcomes = session.in_order(map(asking.request_or_error, states))
        return (_answers(asking, outcome.result(), return_errors) for outcome in outcomes)

    def label(
        self,
        frame: Frame,
        questions: Questions,
        column: str | None = None,
        progress: bool = True,
        *,
        agreement: float | None = None,
        on_report: "OnReport | None" = None,
    ) -> Frame:
        """A pandas or polars frame with the columns of `scorer batch` added.

        With `agreement`, a student answers some rows, and `on_report` is told how many.
        """
        from scorer_service.api.frames_agreement import labelling_for

        asking, settings = Asking(questions), self._sessions.settings
        labelling = labelling_for(frame, asking, column, progress, settings, agreement, on_report)
        with labelling.running(self._sessions.for_questions(asking.questions)) as work:
            try:
                _wait(work)
            except BaseException:
                labelling.stop()
                _wait(work)
                raise
            work.result()
        return cast(Frame, labelling.result())

    def fit(
        self,
        frame: Any,
        questions: Mapping[str, Any],
        column: str | None = None,
        **options: Unpack[FitKeywords],
    ) -> "FitResults":
        """Learn from the labels under each question's id, and answer with the result at once.

        It adds a version of each classifier to the folder `fits`. With `teach=N`, the model labels
        N of the texts that have no label. `FitKeywords` lists the other options.
        """
        from scorer_service.api.workflows import fit_frame

        work = fit_frame.fit(self._sessions.settings, frame, questions, column, **options)
        return self._sessions.with_language_model().run(work)

    def sample(
        self,
        frame: Frame,
        questions: Mapping[str, Any],
        rows: int = 100,
        column: str | None = None,
        progress: bool = True,
    ) -> Frame:
        """The rows that are most worth labelling, each with a suggested answer to correct."""
        from scorer_service.api.workflows.sample import frame_sampling

        sampling = frame_sampling(self._sessions.settings, frame, questions, rows, column, progress)
        self._sessions.for_questions(sampling.questions, expects_fits=False).run(sampling.pick)
        return cast(Frame, sampling.picked_from(frame))

    def evaluate(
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
    ) -> "Evaluation":
        """By question id, how its answers compare with the labels in the column of that id."""
        from scorer_service.api.workflows.evaluate import evaluate_frame
        from scorer_service.quality.thresholds import Aim

        aim = Aim(precision, recall, within)
        session = self._sessions.for_questions(Asking(questions).questions)
        return evaluate_frame(
            session, frame, questions, column, aim, first_level, corrected, progress
        )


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
        self._settings = _settings(model, target, api_key, settings)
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
        self, state: State, questions: Questions, timeout_s: float | None = None
    ) -> Answers:
        asking = Asking(questions)
        request = asking.request(state)
        call = (await self._session(asking)).evaluate(request, timeout_s)
        with contextlib.suppress(ScorerError):
            await asyncio.wrap_future(call)
        return asking.answers(_outcome(call))

    async def ask_many(
        self,
        states: Iterable[State] | AsyncIterable[State],
        questions: Questions,
        return_errors: bool = False,
    ) -> AsyncIterator[Any]:
        asking = _for_many(states, questions)
        requests = (asking.request_or_error(state) async for state in _as_async(states))
        session = await self._session(asking)
        async with contextlib.aclosing(session.when_done(requests)) as outcomes:
            async for outcome in outcomes:
                yield _answers(asking, outcome.result(), return_errors)

    async def label(
        self,
        frame: Frame,
        questions: Questions,
        column: str | None = None,
        progress: bool = True,
        *,
        agreement: float | None = None,
        on_report: "OnReport | None" = None,
    ) -> Frame:
        from scorer_service.api.frames_agreement import labelling_for

        asking, settings = Asking(questions), self._settings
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
    ) -> "Evaluation":
        from scorer_service.api.workflows.evaluate import evaluate_frame
        from scorer_service.quality.thresholds import Aim

        aim, stop = Aim(precision, recall, within), threading.Event()
        session = await self._session(Asking(questions))
        given = frame, questions, column, aim, first_level, corrected, progress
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
    if hasattr(states, "columns"):  # Iterating a frame gives its columns, not its rows.
        raise TypeError('ask_many takes one column, such as frame["text"]; for a frame, use label')
    return Asking(questions)


def _wait(work: Future[None]) -> None:
    while not work.done():
        futures.wait([work], 0.2)  # On Windows, Ctrl-C does not interrupt a wait.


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


async def _as_async(items: Iterable[T] | AsyncIterable[T]) -> AsyncIterator[T]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
