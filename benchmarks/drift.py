"""How far bf16 and int8 move answers from fp32: python -m benchmarks.drift LABELLED.jsonl..."""

import argparse
import asyncio
from pathlib import Path

import numpy as np

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.quality import observing
from scorer_service.quality.examples import Example
from scorer_service.service.served_model import load_model
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions

CLEAR_MARGIN = 0.1


async def probabilities(
    source: str, dtype: str, examples: list[Example]
) -> list[tuple[float, ...]]:
    model = load_model(load_settings(model=source, dtype=dtype, readout="plain"))
    async with model.running():
        return [
            answer.probabilities for answer in await observing.answer(model.evaluator, examples)
        ]


def main(arguments: argparse.Namespace) -> None:
    files = (read_labelled(path, None, None, ReadOptions())[0] for path in arguments.files)
    examples = [row.examples[0] for rows in files for row in rows[: arguments.rows]]
    full = asyncio.run(probabilities(arguments.model, "float32", examples))
    clear = [np.ptp(sorted(shares)[-2:]) > CLEAR_MARGIN for shares in full]
    for dtype in ("bfloat16", "int8"):
        pairs = list(
            zip(full, asyncio.run(probabilities(arguments.model, dtype, examples)), strict=True)
        )
        drift = [np.abs(np.subtract(a, b)).max() for a, b in pairs]
        changed = np.array([np.argmax(a) != np.argmax(b) for a, b in pairs])[clear]
        print(
            f"{dtype:<10}largest change in {len(drift)} answers: mean {np.mean(drift):.4f}, "
            f"most {max(drift):.4f}; {changed.sum()} of {len(changed)} clear answers changed",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=8, help="from each file")
    main(parser.parse_args())
