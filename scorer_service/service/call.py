"""One request's passage: who sent it, and what is learned about it on the way."""

from collections.abc import Sequence
from dataclasses import dataclass

from scorer_service.engine.contract import Trace
from scorer_service.judging.answers import Answer
from scorer_service.service.plan import QuestionPlan


@dataclass
class Call:
    authorization: str
    trace: Trace
    # The same for all of our proxy's attempts; else unique. No caller can choose it.
    id: str
    stamp_rejected: bool  # It was stamped, but not with our secret.
    key_name: str = ""
    questions: int = 0
    input_tokens: int = 0
    scans: bool = False
    answers: Sequence[tuple[QuestionPlan, Answer]] = ()
