"""`Scorer`, the Python API. See docs/python.md."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, cast

from scorer_service.api.asking import Answers, Asking, Questions, State, require_many
from scorer_service.api.scanning import Scanning
from scorer_service.api.session import Session
from scorer_service.api.sessions import Sessions
from scorer_service.errors import SetupError
from scorer_service.settings import Settings, load_settings

if TYPE_CHECKING:
    from scorer_service.api.frames_agreement import OnReport
    from scorer_service.api.workflows.evaluate import Evaluation
    from scorer_service.api.workflows.fit_results import FitResults

Frame = TypeVar("Frame")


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
        self._sessions = Sessions(settings_from(model, target, api_key, settings))

    @property
    def session(self) -> Session:
        return self._sessions.current

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._sessions.close()

    def ask(
        self,
        state: State,
        questions: Questions,
        timeout_s: float | None = None,
        *,
        scan: bool = False,
        part_tokens: int | None = None,
    ) -> Answers:
        """Answers by question id. It tries again while the server is busy, until the deadline.

        With `scan`, it reads the state in parts, and each answer has a `span` and a `field`.
        """
        asking = Asking(questions, scan, part_tokens)
        request = asking.request(state)
        call = self._sessions.for_questions(asking.questions).evaluate(request, timeout_s)
        try:
            return asking.answers_to(call)
        finally:
            call.cancel()

    def ask_many(
        self,
        states: Iterable[State],
        questions: Questions,
        return_errors: bool = False,
        *,
        scan: bool = False,
        part_tokens: int | None = None,
    ) -> Iterator[Any]:
        """Each state's answers, in order, over one stream. It takes states only as it needs them.

        With `return_errors`, a state that fails yields its ScorerError instead of raising it.
        """
        require_many(states)
        asking = Asking(questions, scan, part_tokens)
        session = self._sessions.for_questions(asking.questions)
        outcomes = session.in_order(map(asking.request_or_error, states))
        return (asking.answers_or_error(outcome.result(), return_errors) for outcome in outcomes)

    def label(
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
        """A pandas or polars frame with the columns of `scorer batch` added.

        With `agreement`, a student answers some rows, and `on_report` is told how many.
        """
        from scorer_service.api.frames_agreement import labelling_for

        asking, settings = Asking(questions, scan, part_tokens), self._sessions.settings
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
        scan: bool = False,
        part_tokens: int | None = None,
    ) -> "Evaluation":
        """By question id, how its answers compare with the labels in the column of that id."""
        from scorer_service.api.workflows.evaluate import evaluate_frame
        from scorer_service.quality.thresholds import Aim

        aim, scanning = Aim(precision, recall, within), Scanning(scan, part_tokens)
        session = self._sessions.for_questions(Asking(questions).questions)
        return evaluate_frame(
            session, frame, questions, column, aim, first_level, corrected, progress, scanning
        )


def settings_from(
    model: str | None, target: str | None, key: str | None, more: dict[str, Any]
) -> Settings:
    if model and target:
        raise SetupError("pass model to load one here, or target to ask a server, not both")
    if unknown := more.keys() - Settings.model_fields.keys():
        raise SetupError(f"there is no setting {min(unknown)!r}")
    return load_settings(model=model and str(model), target=target, SCORER_API_KEY=key, **more)


def _wait(work: Future[None]) -> None:
    while not work.done():
        futures.wait([work], 0.2)  # On Windows, Ctrl-C does not interrupt a wait.
