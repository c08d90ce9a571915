"""Runs the models on many states, for what is learned from them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from scorer_service.errors import ScorerError, SetupError
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Request
from scorer_service.judging.readouts.base import Floats
from scorer_service.quality.examples import Example
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.plan import Plan

T = TypeVar("T")
Advance = Callable[[int], None]

ROWS_AT_ONCE = 64
NAMESPACE = "fit"


class Observed(NamedTuple):
    values: Floats  # [rows, size], with a readout's options in the question's order.
    label_masses: list[float]


async def observe(
    evaluator: Evaluator, examples: Sequence[Example], readout: str, advance: Advance
) -> Observed:
    async def one(example: Example) -> tuple[Floats, float]:
        plan = plan_for(evaluator, example, readout)
        [item], results = plan.questions, await evaluator.run(plan, NAMESPACE)
        values = item.reading.values(results)
        in_order = values[item.places] if item.reading.from_labels else values
        return in_order, item.reading.label_mass(results)

    found = await _each(one, examples, advance)
    return Observed(np.array([values for values, _ in found]), [mass for _, mass in found])


async def answer(
    evaluator: Evaluator, examples: Sequence[Example], advance: Advance = lambda _: None
) -> list[Answer]:
    """As a server would, with its fits."""

    async def one(example: Example) -> Answer:
        return (await evaluator.score(plan_for(evaluator, example), NAMESPACE))[0]

    return await _each(one, examples, advance)


def plan_for(evaluator: Evaluator, example: Example, readout: str | None = None) -> Plan:
    try:
        return evaluator.plan(Request(example.state, (example.question,), readout=readout))
    except ScorerError as error:
        raise SetupError(f"line {example.line}: {error}") from None


async def _each(
    one: Callable[[Example], Awaitable[T]], examples: Sequence[Example], advance: Advance
) -> list[T]:
    found: dict[int, T] = {}

    async def work(waiting: Iterator[tuple[int, Example]]) -> None:
        for index, example in waiting:
            found[index] = await one(example)
            advance(1)

    waiting = enumerate(examples)
    await asyncio.gather(*(work(waiting) for _ in range(ROWS_AT_ONCE)))
    return [found[index] for index in range(len(examples))]
