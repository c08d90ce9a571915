"""`batch` and `eval` against the engine alone: python -m benchmarks.bulk --help"""

import argparse
import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.features import Bench
from benchmarks.processes import free_port, scorer_server
from scorer_service.api.asking import Asking
from scorer_service.intake.limits import STREAM_WINDOW
from scorer_service.rpc.requests import read_request
from scorer_service.service.evaluator import Evaluator
from scorer_service.service.served_model import load_model
from scorer_service.settings import load_settings


async def engine_seconds(evaluator: Evaluator, bench: Bench, rows: int) -> float:
    """The model and the encoder, on prompts that are built already."""
    requests = map(Asking(bench.questions).request, bench.texts(rows))
    plans = iter([evaluator.plan(read_request(request)) for request in requests])

    async def work() -> None:
        for plan in plans:
            await evaluator.score(plan, "")

    start = time.perf_counter()
    await asyncio.gather(*(work() for _ in range(STREAM_WINDOW)))
    return time.perf_counter() - start


def command_seconds(bench: Bench, verb: str, rows: int, target: str) -> float:
    """With the command's own start."""
    if verb == "batch":
        arguments = bench.unlabelled(rows)
    else:
        labelled = [bench.rows[0] | {"state": text} for text in bench.texts(rows)]
        arguments = [bench.write("labelled.jsonl", labelled)]
    start = time.perf_counter()
    bench.run(verb, *arguments, SCORER_TARGET=target, SCORER_API_KEY=bench.key)
    return time.perf_counter() - start


async def main(arguments: argparse.Namespace, folder: Path) -> None:
    bench, ports = Bench(arguments, folder), {"port": free_port(), "grpc_port": free_port()}
    model, rows = load_model(load_settings(model=arguments.model)), arguments.rows
    target, health = f"127.0.0.1:{ports['grpc_port']}", f"http://127.0.0.1:{ports['port']}/health"
    shares: dict[str, list[float]] = {"batch": [], "eval": []}
    with scorer_server(["serve", "--model", arguments.model], ports, health):
        await engine_seconds(model.evaluator, bench, 50)
        command_seconds(bench, "batch", 50, target)
        for verb in list(shares) * arguments.rounds:
            alone = await engine_seconds(model.evaluator, bench, rows)
            shares[verb].append(alone / (taken := command_seconds(bench, verb, rows, target)))
            print(f"engine {alone:.1f} s, {verb} {taken:.1f} s", flush=True)
    await model.evaluator.aclose()
    for verb, found in shares.items():
        median = statistics.median(found)
        print(f"{verb}: {median:.0%} of the engine's rate ({min(found):.0%} to {max(found):.0%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path, help="JSON Lines: short texts, and one question")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rows", type=int, default=900)
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(parser.parse_args(), Path(temporary)))
