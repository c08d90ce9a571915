"""Each feature through each interface, on Linux: python -m benchmarks.features --help"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks.processes import free_port, scorer_server
from scorer_service import Scorer
from scorer_service.fits.folder import Folder
from scorer_service.formats import system_one
from scorer_service.settings import Settings

COMMAND = [sys.executable, "-m", "scorer_service"]
STREAMED_ROWS, DIRECT_BATCH = 3000, 32


class Bench:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments, self.folder = arguments, folder
        self.rows = [
            json.loads(line) for line in arguments.labelled.read_text("utf-8").splitlines()
        ]
        self.questions = self.rows[0]["questions"]
        [(self.id, self.question)] = self.questions.items()
        self.asked = self.write("questions.json", [self.questions])
        (folder / "fits").mkdir()
        os.environ.update(SCORER_DATA_DIR=str(folder), SCORER_FITS=str(folder / "fits"))
        adding = [*COMMAND, "keys", "add", "bench", "--credit", str(10**12)]
        self.key = subprocess.check_output(adding, text=True).strip()
        self._taken = 0

    def texts(self, count: int) -> list[str]:
        """Numbered, so that no cache has seen them."""
        numbers, self._taken = range(self._taken, self._taken + count), self._taken + count
        return [f"{self.rows[n % len(self.rows)]['state']} ({n})" for n in numbers]

    def write(self, name: str, rows: list[Any]) -> Path:
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        return self.folder / name

    def unlabelled(self, count: int) -> list[object]:
        rows = self.write("rows.jsonl", [{"text": text} for text in self.texts(count)])
        return [rows, "--questions", self.asked, "--out", self.folder / f"{self._taken}.csv"]

    def run(self, *arguments: object, **env: str) -> int:
        """Return the command's peak memory. Linux's own figure would start from this process's."""
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = psutil.Popen([*COMMAND, *map(str, arguments)], env=os.environ | env, **quiet)
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(OSError, IndexError):
                peak = _peak_bytes(process.pid)
            time.sleep(0.02)
        if process.returncode:
            sys.exit(f"scorer {arguments} failed")
        return peak


def _peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def timed(name: str, sizes: list[int], work: Callable[[int], int]) -> None:
    """`work` takes a size and returns its peak memory."""
    cells = []
    for size in sizes:
        start, peak = time.perf_counter(), work(size)
        cells.append(f"{size}: {time.perf_counter() - start:.2f} s, {peak / 2**20:.0f} MiB")
    print(f"{name:<34}{' | '.join(cells)}", flush=True)


def json_bodies(bench: Bench) -> dict[str, Callable[[str], object]]:
    asked, criteria = bench.question["instructions"], bench.question["criteria"].items()
    decision = {"id": "q", "type": "choice", "question": asked}
    decision["options"] = [{"name": name, "description": text} for name, text in criteria]
    openai = {"type": "choice", "instructions": asked}
    openai["choices"] = [{"value": name, "description": text} for name, text in criteria]
    default = {"model": "default"}
    return {
        "/v1/systemone": lambda text: default | {"state": text, "questions": bench.questions},
        "/v1/decisions": lambda text: default | {"input": text, "questions": [decision]},
        "/openai/v1/decisions": lambda text: default | {"input": text, "questions": [openai]},
    }


def direct_rate(texts: list[str]) -> float:
    name = Settings().encoder
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)
    start = time.perf_counter()
    texts = sorted(texts, key=len)  # As sentence-transformers does, to save padding.
    with torch.inference_mode():
        for at in range(0, len(texts), DIRECT_BATCH):
            model(**tokenizer(texts[at : at + DIRECT_BATCH], padding=True, return_tensors="pt"))
    return len(texts) / (time.perf_counter() - start)


def against_a_server(
    bench: Bench, server: int, target: str, http: httpx.Client, scorer: Scorer
) -> None:
    sizes, remote = (
        [bench.arguments.rows, 10 * bench.arguments.rows],
        {"SCORER_TARGET": target, "SCORER_API_KEY": bench.key},
    )

    def each(name: str, ask: Callable[[str], object]) -> None:
        timed(name, sizes, lambda count: after(list(map(ask, bench.texts(count)))))

    def after(_: object) -> int:
        return _peak_bytes(server)

    def post(path: str, body: Callable[[str], object]) -> Callable[[str], object]:
        return lambda text: http.post(path, json=body(text)).raise_for_status()

    def stream(questions: Any) -> Callable[[int], int]:
        return lambda n: after(list(scorer.ask_many(bench.texts(n), questions)))

    scorer.ask("Warm", bench.questions)
    each("Scorer.ask, over gRPC", lambda text: scorer.ask(text, bench.questions))
    for path, body in json_bodies(bench).items():
        each(path, post(path, body))
    timed("Scorer.ask_many, over the stream", sizes, stream(bench.questions))
    timed("batch", sizes, lambda n: bench.run("batch", *bench.unlabelled(n), **remote))
    timed(
        "eval", sizes, lambda n: bench.run("eval", bench.write("l.jsonl", bench.rows[:n]), **remote)
    )
    one = bench.write("one.json", [system_one.EXAMPLE | {"questions": bench.questions}])
    timed("score", [1], lambda _: bench.run("score", one, **remote))

    def send(file: Path, _: int) -> int:
        return after(post("/v1/systemone", json.loads)(file.read_text("utf-8")))

    for file in bench.arguments.requests:
        timed(file.stem[:33], [1], partial(send, file))

    model, out = ("--model", bench.arguments.model), ("--out", bench.folder / "fits")
    timed(
        "sample",
        [10 * n for n in sizes],
        lambda n: bench.run("sample", *bench.unlabelled(n), "--rows", 20, *model),
    )
    timed(
        "fit",
        [2 * n for n in sizes],
        lambda n: bench.run("fit", bench.write("l.jsonl", bench.rows[:n]), *out, *model),
    )
    time.sleep(1)
    print("the classifier is a", Folder(bench.folder / "fits").live_fits()[0].method_in_words)
    each(
        "/v1/classify",
        post("/v1/classify", lambda text: {"state": text, "classifiers": [bench.id]}),
    )
    timed("a classifier over the stream", [STREAMED_ROWS // 10, STREAMED_ROWS], stream([bench.id]))
    print(
        f"the encoder alone, in transformers: {direct_rate(bench.texts(STREAMED_ROWS)):.0f} rows/s"
    )


def main(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        bench, port, grpc_port = Bench(arguments, Path(folder)), free_port(), free_port()
        timed(
            "python, importing grpc",
            [1],
            lambda _: subprocess.call([sys.executable, "-c", "import grpc"]),
        )
        timed("scorer --help", [1], lambda _: bench.run("--help"))
        url, target, start = (
            f"http://127.0.0.1:{port}",
            f"127.0.0.1:{grpc_port}",
            time.perf_counter(),
        )
        ports = {"port": port, "grpc_port": grpc_port}
        server = stack.enter_context(
            scorer_server(["serve", "--model", arguments.model], ports, f"{url}/health")
        )
        print(f"{arguments.model} serves after {time.perf_counter() - start:.1f} s")
        headers = {"Authorization": f"Bearer {bench.key}"}
        http = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=600))
        scorer = stack.enter_context(Scorer(target=target, api_key=bench.key))
        against_a_server(bench, server, target, http, scorer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path, help="JSON Lines: short texts, and one choice")
    parser.add_argument("--requests", nargs="*", type=Path, default=[], help="System One bodies")
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    parser.add_argument("--rows", type=int, default=10, help="the usual size")
    main(parser.parse_args())
