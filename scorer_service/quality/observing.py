"""Runs the models on many states, for what is learned from them."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from scorer_service.errors import ScorerError, SetupError
from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Request
from scorer_service.judging.reading import FeatureSource, Floats, State
from scorer_service.quality.examples import Example
from scorer_service.quality.progress import Advance
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.plan import Plan

T = TypeVar("T")

ROWS_AT_ONCE = 64
NAMESPACE = "fit"


class Observed(NamedTuple):
    values: Floats  # [rows, options], in the question's order.
    label_masses: list[float]


async def scores(
    evaluator: Evaluator, examples: Sequence[Example], readout: str, advance: Advance
) -> Observed:
    async def one(example: Example) -> tuple[Floats, float]:
        [item] = plan_for(evaluator, example, readout).questions
        results = await evaluator.run(item.reading.passes, NAMESPACE, readings=[item.reading])
        return item.reading.values(results)[item.places], item.reading.label_mass(results)

    found = await _each(one, examples, advance)
    return Observed(np.array([values for values, _ in found]), [mass for _, mass in found])


async def features(
    evaluator: Evaluator, examples: Sequence[Example], source: FeatureSource, advance: Advance
) -> Floats:
    """[rows, size]"""

    async def one(example: Example) -> Floats:
        reading = source.features(example.question, State(example.state))
        return reading.values(await evaluator.run(reading.passes, NAMESPACE))

    return np.array(await _each(one, examples, advance))


def fits_the_context(evaluator: Evaluator, example: Example, source: FeatureSource) -> bool:
    views = source.features(example.question, State(example.state)).views
    return all(prompt.length <= evaluator.limits.sequence for prompt, _ in views)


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
        raise SetupError(f"{example.place}: {error}") from None


async def _each(
    one: Callable[[Example], Awaitable[T]], examples: Sequence[Example], advance: Advance
) -> list[T]:
    found: dict[int, T] = {}

    async def work(waiting: Iterator[tuple[int, Example]]) -> None:
        for index, example in waiting:
            found[index] = await one(example)
            advance(1)

    waiting = enumerate(examples)
    workers = [asyncio.create_task(work(waiting)) for _ in range(ROWS_AT_ONCE)]
    try:
        await asyncio.gather(*workers)
    finally:  # The loop may serve on after a failure.
        for worker in workers:
            worker.cancel()
    return [found[index] for index in range(len(examples))]
