"""Unfitted accuracy, with the settings of the environment: python -m benchmarks.accuracy --help"""

import argparse
import asyncio
import time
from pathlib import Path
from statistics import fmean

from scorer_service.cli.labelled import read_labelled
from scorer_service.judging.questions import Request
from scorer_service.quality.metrics import Outcome, measure
from scorer_service.service.served_model import ServedModel, load_model
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions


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
            metrics = measure(
                [Outcome(e, a) for e, [a] in zip(examples, answers, strict=True)], 0.9
            )
            readings = [plan.questions[0].reading for plan in plans]
            accuracies.append(metrics.accuracy)
            print(
                f"{path.stem:<14}accuracy {metrics.accuracy:.3f}",
                f"sureness {fmean(max(answer.probabilities) for [answer] in answers):.3f}",
                f"calibration error {metrics.calibration_error:.3f}",
                f"names {fmean(reading.readout == 'names' for reading in readings):.0%}",
                f"encoder {fmean(bool(reading.encoded) for reading in readings):.0%}",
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
