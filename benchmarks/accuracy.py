"""Unfitted accuracy, with the settings of the environment: python -m benchmarks.accuracy --help"""

import argparse
import asyncio
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.judging.questions import Kind, Request
from scorer_service.quality.metrics import measure
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.service.served_model import ServedModel, load_model
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions


def _sides(outcomes: list[Outcome]) -> list[str]:
    def yeses(*labels: int) -> float:
        return fmean(o.answer.best == 0 for o in outcomes if o.example.label in labels)

    return [f"yes {yeses(0, 1):.2f}", f"caught {yeses(0):.3f}", f"false alarms {yeses(1):.3f}"]


async def main(model: ServedModel, arguments: argparse.Namespace) -> None:
    evaluator, accuracies = model.evaluator, []
    async with model.running():
        for path in arguments.files:
            rows, _ = read_labelled(path, None, None, ReadOptions())
            examples = [example for row in rows[: arguments.rows] for example in row.examples]
            start = time.perf_counter()
            plans = [evaluator.plan(Request(e.state, (e.question,))) for e in examples]
            answers = await asyncio.gather(*(evaluator.score(plan, "") for plan in plans))
            rate = len(examples) / (time.perf_counter() - start)
            outcomes = [Outcome(e, a) for e, [a] in zip(examples, answers, strict=True)]
            metrics = measure(outcomes, Aim())
            readings = [plan.questions[0].reading for plan in plans]
            accuracies.append(metrics.accuracy)
            print(
                f"{path.stem:<14}accuracy {metrics.accuracy:.3f}",
                f"sureness {fmean(max(answer.probabilities) for [answer] in answers):.3f}",
                f"calibration error {metrics.calibration_error:.3f}",
                *(_sides(outcomes) if examples[0].question.kind is Kind.YES_NO else []),
                ", ".join(Counter(reading.name for reading in readings)),
                f"{rate:.1f} rows/s",
                sep=" | ",
                flush=True,
            )
    print(f"mean accuracy {fmean(accuracies):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="labelled JSON Lines")
    parser.add_argument("--model")
    parser.add_argument("--rows", type=int, default=100, help="from the start of each file")
    given = parser.parse_args()
    asyncio.run(main(load_model(load_settings(model=given.model)), given))
