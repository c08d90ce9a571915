"""The shapes of request that are measured, as text and as bare token ids."""

import random
from typing import Any, NamedTuple

from scorer_service.engine.contract import Prompt


class Workload(NamedTuple):
    state_tokens: int
    questions: int
    options: int = 4
    clients: int = 1


WORKLOADS = {
    "tiny": Workload(5, 1, options=2),
    "single": Workload(100, 1),
    "ticket": Workload(150, 3),
    "fan-out": Workload(1000, 16),
    "wide": Workload(20, 1, options=77),
    "concurrent": Workload(30, 1, clients=16),
}

# Each is one token in common vocabularies.
WORDS = """
order card late price refund account phone screen water travel music paper garden winter market
letter doctor school engine window coffee ticket bridge forest camera dinner office river animal
number island kitchen morning station picture machine country evening teacher
""".split()  # noqa: SIM905


def words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS, k=count))


def request_body(workload: Workload, rng: random.Random, state: str = "") -> dict[str, Any]:
    """A System One request whose state and questions no cache has seen."""
    names = [f"{first} {second}" for first in WORDS for second in WORDS]
    return {
        "model": "default",
        "state": state or words(rng, workload.state_tokens),
        "questions": {
            f"q{index}": {
                "type": "choice",
                "instructions": words(rng, 5) + "?",
                "criteria": dict.fromkeys(
                    rng.sample(WORDS if workload.options < 27 else names, workload.options)
                ),
            }
            for index in range(workload.questions)
        },
    }


def random_prompts(workload: Workload, rng: random.Random, vocabulary: int) -> list[Prompt]:
    """Prompts of about the same lengths as request_body's, with no tokenizer."""

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(vocabulary), k=count))

    numeric = workload.options > 26
    first = 10 if workload.options <= 90 else 100
    # A number is a space, then a token for each digit.
    numbers = ((10, *map(int, str(first + i))) for i in range(workload.options))
    labels = tuple(numbers if numeric else ((i,) for i in range(workload.options)))
    state = tokens(workload.state_tokens)
    question_tokens = 24 + (6 if numeric else 4) * workload.options
    return [Prompt(state, tokens(question_tokens), labels) for _ in range(workload.questions)]
