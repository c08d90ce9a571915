"""Headers that name the fits behind a response, as the hosted formats have no field for them."""

from collections.abc import Iterable
from urllib.parse import quote

from scorer_service.v1 import scorer_pb2 as pb

MAX_HEADER_CHARS = 3000
MAX_BY_QUESTION_CHARS = 600  # Some proxies allow 4 KiB for all headers together.


def fit_headers(response: pb.EvaluateResponse) -> dict[str, str]:
    answers = response.answers
    by_question = (f"{place}={_fit(a)}" for place, a in enumerate(answers) if a.fit_method)
    headers = {
        "X-Scorer-Fits": _listed(_fit(a) for a in answers if a.HasField("verdict")),
        "X-Scorer-Fits-By-Question": _listed(by_question, MAX_BY_QUESTION_CHARS),
        "X-Scorer-Near-Misses": _listed(_quoted(a.near_miss) for a in answers if a.near_miss),
    }
    return {name: value for name, value in headers.items() if value}


def _fit(answer: pb.Answer) -> str:
    if answer.HasField("verdict"):
        return _quoted(f"{answer.verdict.classifier}@{answer.verdict.version}")
    return "type-temperature"


def _quoted(versioned: str) -> str:
    name, _, version = versioned.rpartition("@")
    return f"{quote(name, safe='')}@{version}"


def _listed(entries: Iterable[str], max_chars: int = MAX_HEADER_CHARS) -> str:
    """As many as fit: a client drops a response whose headers are too long."""
    text = ", ".join(dict.fromkeys(entries))
    return text if len(text) <= max_chars else text[:max_chars].rpartition(" ")[0] + " ..."
