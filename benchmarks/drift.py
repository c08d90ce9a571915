"""How far bf16 moves probabilities from fp32: python -m benchmarks.drift LABELLED.jsonl..."""

import argparse
import asyncio
import json
from pathlib import Path

import numpy as np

from rest_bridge import system_one
from scorer_service.judging.questions import Request
from scorer_service.rpc.requests import read_request
from scorer_service.service.served_model import load_model
from scorer_service.settings import load_settings


async def probabilities(
    source: str, dtype: str, requests: list[Request]
) -> list[tuple[float, ...]]:
    model = load_model(load_settings(model=source, dtype=dtype, readout="plain"))
    async with model.running():
        evaluator = model.evaluator
        results = await asyncio.gather(*(evaluator.score(evaluator.plan(r), "") for r in requests))
    return [answer.probabilities for answers in results for answer in answers]


def main(arguments: argparse.Namespace) -> None:
    requests = []
    for path in arguments.files:
        for line in path.read_text("utf-8").splitlines()[: arguments.rows]:
            row = json.loads(line)
            body = {"model": "default", "state": row["state"], "questions": row["questions"]}
            requests.append(read_request(system_one.to_rpc(body)))
    full, low = (
        asyncio.run(probabilities(arguments.model, dtype, requests))
        for dtype in ("float32", "bfloat16")
    )
    drift = np.array([np.abs(np.subtract(a, b)).max() for a, b in zip(full, low, strict=True)])
    median, p99, most = np.percentile(drift, [50, 99, 100])
    print(f"{len(drift)} answers, {np.mean(drift <= 0.03):.1%} within 0.03")
    print(f"largest change in an answer: median {median:.4f}, p99 {p99:.4f}, most {most:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=15, help="from each file")
    main(parser.parse_args())
