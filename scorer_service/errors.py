"""The faults that callers and operators see. Each transport maps a reason in one table."""

import enum
import logging
import re
import traceback
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

FieldPath = tuple[str | int, ...]

SCAN_DEADLINE_ADVICE = (
    "A long scan needs a higher SCORER_TIMEOUT_S, or the stream, which waits while the scan "
    "advances: EvaluateStream, Scorer.ask_many, Scorer.label or scorer batch"
)


class Reason(enum.StrEnum):
    INVALID_REQUEST = "INVALID_REQUEST"
    TOO_MANY_TOKENS = "TOO_MANY_TOKENS"
    REQUEST_TOO_LARGE = "REQUEST_TOO_LARGE"
    UNKNOWN_MODEL = "UNKNOWN_MODEL"
    UNKNOWN_CLASSIFIER = "UNKNOWN_CLASSIFIER"
    UNAUTHENTICATED = "UNAUTHENTICATED"
    PERMISSION_DENIED = "PERMISSION_DENIED"
    INSUFFICIENT_CREDIT = "INSUFFICIENT_CREDIT"
    RATE_LIMITED = "RATE_LIMITED"
    OVERLOADED = "OVERLOADED"
    OUT_OF_MEMORY = "OUT_OF_MEMORY"
    UPLOAD_TIMEOUT = "UPLOAD_TIMEOUT"
    DEADLINE_EXCEEDED = "DEADLINE_EXCEEDED"
    UNAVAILABLE = "UNAVAILABLE"
    ENGINE_FAILURE = "ENGINE_FAILURE"
    INTERNAL = "INTERNAL"


class Problem(NamedTuple):
    path: FieldPath  # Into the request; empty for the request as a whole.
    message: str
    kind: str = "value_error"

    @property
    def field(self) -> str:
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in self.path)
        return "".join(steps).removeprefix(".")

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.path else self.message


class ScorerError(Exception):
    """A failed request. The message may quote the caller's names, so it is never logged."""

    reasons: ClassVar[tuple[Reason, ...]] = ()
    labelled: Any = None  # From `Scorer.label`: the frame, as far as it was answered.

    def __new__(cls, reason: str, *_: object, **__: object) -> "ScorerError":
        """Gives the subclass for the reason, so that a caller can catch one kind of failure."""
        kind = next((c for c in ScorerError.__subclasses__() if reason in c.reasons), cls)
        return Exception.__new__(kind, reason, *_)

    def __init__(
        self,
        reason: str,  # A Reason, or one of the bridge's own: NO_ROUTE, WRONG_METHOD.
        problem: str | Sequence[Problem],
        field: str = "",  # Of the gRPC request, such as questions[2].id
        retry_after_s: float | None = None,
    ) -> None:
        path = tuple(int(step) if step.isdigit() else step for step in re.findall(r"\w+", field))
        self.reason = reason
        self.problems = [Problem(path, problem)] if isinstance(problem, str) else list(problem)
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return "; ".join(map(str, self.problems))

    def renumber_questions(self, asked: Sequence[int]) -> None:
        """For a request with only some of a caller's questions: `asked` has their indices."""
        self.problems = [
            problem._replace(path=("questions", asked[int(path[1])], *path[2:]))
            if (path := problem.path)[:1] == ("questions",) and path[1:]
            else problem
            for problem in self.problems
        ]


class InvalidRequest(ScorerError):
    reasons = Reason.INVALID_REQUEST, Reason.TOO_MANY_TOKENS, Reason.REQUEST_TOO_LARGE


class NotFound(ScorerError):
    reasons = Reason.UNKNOWN_MODEL, Reason.UNKNOWN_CLASSIFIER


class AccessDenied(ScorerError):
    reasons = Reason.UNAUTHENTICATED, Reason.PERMISSION_DENIED, Reason.INSUFFICIENT_CREDIT


class Unavailable(ScorerError):
    """It is worth trying again later."""

    reasons = Reason.UNAVAILABLE, Reason.OVERLOADED, Reason.RATE_LIMITED


class DeadlineExceeded(ScorerError):
    reasons = Reason.DEADLINE_EXCEEDED, Reason.UPLOAD_TIMEOUT


class SetupError(Exception):
    """A setting, file or model that cannot be used. The command prints the message and exits."""


def log_fault(logger: logging.Logger, error: BaseException, *request_ids: str) -> None:
    """Log where an exception came from, but not its message, which may quote the input."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("unexpected %s in %s\n%s", type(error).__name__, ", ".join(request_ids), frames)
