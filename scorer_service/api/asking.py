"""From a caller's states and questions to requests, and from responses to typed answers."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from scorer_service.api.answer_columns import near_misses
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

    def __init__(self, questions: Questions) -> None:
        """Raises ScorerError if they are malformed."""
        self._format: Format = system_one if isinstance(questions, Mapping) else classify
        if isinstance(questions, Mapping):
            body: dict[str, Any] = {"model": "any", "questions": dict(questions)}
        else:
            body = {"classifiers": [questions] if isinstance(questions, str) else list(questions)}
        with _as_json("questions"):
            self.questions = self._format.to_rpc(body | {"state": ""}).questions

    def request(self, state: object) -> pb.EvaluateRequest:
        return pb.EvaluateRequest(state=state_content(state), questions=self.questions)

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
        response: Any = self._format.from_rpc({}, outcome)
        answers: Answers = response.answers
        return answers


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
