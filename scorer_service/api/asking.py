"""From a caller's states and questions to requests, and from responses to typed answers."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from scorer_service.api.answer_columns import near_misses
from scorer_service.api.scanning import Scanning
from scorer_service.errors import Reason, ScorerError
from scorer_service.formats import classify, system_one
from scorer_service.formats.json_bodies import Format, located, to_content
from scorer_service.v1 import scorer_pb2 as pb

State = str | dict[str, Any] | list[Any]
# A System One `questions` map, or the names of classifiers.
Questions = Mapping[str, Any] | Sequence[str]
Answer = system_one.ChoiceAnswer | system_one.NoulAnswer | system_one.ScoreAnswer
Answers = dict[str, Answer]


class Asking:
    """The same questions about any number of states."""

    def __init__(
        self, questions: Questions, scan: bool = False, part_tokens: int | None = None
    ) -> None:
        """Raises ScorerError if they are malformed."""
        self.scanning = Scanning(scan, part_tokens)
        # System One's answers have no place for a span.
        self._format: Format = (
            system_one if isinstance(questions, Mapping) and not scan else classify
        )
        if isinstance(questions, Mapping):
            self._body: dict[str, Any] = {"model": "any", "questions": dict(questions)}
        else:
            self._body = {
                "classifiers": [questions] if isinstance(questions, str) else list(questions)
            }
        with _as_json("questions"):
            self.questions = self._format.to_rpc(self._body | {"state": ""}).questions

    def request(self, state: object) -> pb.EvaluateRequest:
        return pb.EvaluateRequest(
            state=state_content(state), questions=self.questions, **vars(self.scanning)
        )

    def request_or_error(self, state: object) -> pb.EvaluateRequest | ScorerError:
        try:
            return self.request(state)
        except ScorerError as error:
            return error

    def located(self, error: ScorerError) -> ScorerError:
        """With its field named as the caller wrote it."""
        request = pb.EvaluateRequest(questions=self.questions)
        with contextlib.suppress(ScorerError), located(self._format, request):
            raise error
        return error

    def answers(self, outcome: pb.EvaluateResponse | ScorerError) -> Answers:
        if isinstance(outcome, ScorerError):
            raise self.located(outcome)
        warn(near_misses(outcome))
        response: Any = self._format.from_rpc(self._body, outcome)
        answers: Answers = response.answers
        return answers

    def answers_to(self, call: Future[pb.EvaluateResponse]) -> Answers:
        try:
            response = call.result()
        except ScorerError as error:
            raise self.located(error) from None
        return self.answers(response)

    def answers_or_error(
        self, outcome: pb.EvaluateResponse | ScorerError, return_errors: bool
    ) -> Answers | ScorerError:
        if return_errors and isinstance(outcome, ScorerError):
            return self.located(outcome)
        return self.answers(outcome)


def require_many(states: object) -> None:
    if isinstance(states, str | dict):
        raise TypeError("ask_many takes many states, such as a list; for one, use ask")
    if hasattr(states, "columns"):  # Iterating a frame gives its columns, not its rows.
        raise TypeError('ask_many takes one column, such as frame["text"]; for a frame, use label')


def state_content(state: object) -> pb.Content:
    if not isinstance(state, str | dict | list):
        problem = f"must be a string, a dict or a list, not {type(state).__name__}"
        raise ScorerError(Reason.INVALID_REQUEST, problem, "state")
    with _as_json("state"):
        return to_content(state) or pb.Content()


def warn(notes: Iterable[str]) -> None:
    for note in sorted(notes):
        warnings.warn(note, stacklevel=1)  # From one place, so Python shows each note once.


@contextlib.contextmanager
def _as_json(field: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        problem = f"cannot be sent as JSON in UTF-8: {type(error).__name__}: {str(error)[:100]}"
        raise ScorerError(Reason.INVALID_REQUEST, problem, field) from None
