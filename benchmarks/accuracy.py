"""Unfitted accuracy, with the settings of the environment: python -m benchmarks.accuracy --help"""

import argparse
import asyncio
from pathlib import Path

from scorer_service.cli.labelled import read_labelled
from scorer_service.judging.questions import Request
from scorer_service.quality.metrics import Outcome, measure
from scorer_service.quality.report import figures
from scorer_service.service.served_model import ServedModel, load_model
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions


async def main(model: ServedModel, arguments: argparse.Namespace) -> None:
    async with model.running():
        for path in arguments.files:
            rows, _ = read_labelled(path, None, None, ReadOptions())
            examples = [example for row in rows[: arguments.rows] for example in row.examples]
            plans = [model.evaluator.plan(Request(e.state, (e.question,))) for e in examples]
            answers = await asyncio.gather(*(model.evaluator.score(plan, "") for plan in plans))
            outcomes = [Outcome(e, a) for e, [a] in zip(examples, answers, strict=True)]
            print(path.stem, figures(measure(outcomes, 0.9)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--rows", type=int, default=50, help="from the start of each file")
    given = parser.parse_args()
    asyncio.run(main(load_model(load_settings(model=given.model)), given))
