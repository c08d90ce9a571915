"""A classifier on the encoder, through `label` and `batch` with a stored key and credit, against
sentence-transformers and scikit-learn: python -m benchmarks.classifier --help
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd  # type: ignore[import-untyped]
import psutil

from benchmarks.processes import free_port, scorer_server
from scorer_service import Scorer
from scorer_service.api.rows.labelled import read_labelled
from scorer_service.fits.fit import Fit, Method
from scorer_service.fits.folder import Folder
from scorer_service.quality import learners, observing, selection
from scorer_service.quality.examples import Example, option_names
from scorer_service.quality.rows import Rows
from scorer_service.service.served_model import load_model
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions

NAME, CREDIT = "measured", 10**9


async def fit_on_encoder(examples: list[Example], out: Path) -> None:
    """The head that `scorer fit` learns on the encoder, without trying the other methods."""
    out.mkdir()
    served = load_model(load_settings(fits=out), language_model=False)
    question = examples[0].question
    texts = [option.description or option.name for option in question.options]
    described = [examples[0]._replace(state=text) for text in texts]
    source = served.evaluator.readouts.sources["encoder"]
    async with served.running():
        vectors = await observing.features(
            served.evaluator, examples + described, source, lambda _: None
        )
    own, extra = np.split(vectors, [len(examples)])
    labels, levels = np.array([example.label for example in examples]), np.arange(len(texts))
    more, soft = Rows(levels, {"encoder": extra}, 1), np.eye(len(texts))[labels]
    rows = Rows(labels, {"encoder": own}, 1, more, soft=soft)
    head = selection.Candidate(Method.HEAD, ("encoder",), 0)
    [trial] = selection.try_each(rows, [head], np.arange(len(labels)))
    correction, scope = selection.learn(trial, rows), learners.learn_scope(own, extra)
    assert correction
    with Folder.editing(out) as folder:
        fit = Fit(NAME, question.kind, question, head.inputs, correction, served.basis, scope=scope)
        folder.add(fit, live=True)


def command(*words: object, **env: str) -> str:
    full = [sys.executable, "-m", "scorer_service", *map(str, words)]
    if (
        done := subprocess.run(full, env=os.environ | env, capture_output=True, text=True)
    ).returncode:
        sys.exit(done.stderr)
    return done.stdout.strip()


def timed(server: int, work: Callable[[], object]) -> Any:
    """Seconds on the clock, of the server's CPU, and of the client's."""

    def now() -> Any:
        server_s = sum(psutil.Process(server).cpu_times()[:2])
        return np.array([time.perf_counter(), server_s, sum(os.times()[:4])])

    before = now()
    work()
    return now() - before


def ask_peer(peer: Any, texts: list[str], labels: list[str] | None = None) -> Any:
    print(json.dumps([texts, labels]), file=peer.stdin, flush=True)
    return json.loads(peer.stdout.readline() or sys.exit("the peer has stopped"))


def compare(arguments: argparse.Namespace, folder: Path, peer: Any) -> None:
    read = read_labelled(arguments.labelled, None, None, ReadOptions())
    examples = [row.examples[0] for row in read[0]]
    train, test = examples[::2], examples[1::2]
    texts = pd.read_csv(arguments.texts).iloc[:, 0].drop_duplicates().to_frame("text")
    if len(texts) < (needed := 2 * arguments.rows * arguments.rounds):
        sys.exit(f"{needed} different texts are needed, so that the server's cache answers none")
    slices = (texts[start : start + arguments.rows] for start in range(0, needed, arguments.rows))

    def labels(group: list[Example]) -> list[str]:
        return [option_names(example.question)[example.label] for example in group]

    os.environ.pop("SCORER_API_KEY", None)
    os.environ |= {"SCORER_DATA_DIR": str(folder), "SCORER_MODEL": arguments.model}
    asyncio.run(fit_on_encoder(train, folder / "fits"))
    ask_peer(peer, [example.state for example in train], labels(train))
    key = command("keys", "add", NAME, "--credit", CREDIT)
    ports = {"port": free_port(), "grpc_port": free_port()}
    target, health = f"127.0.0.1:{ports['grpc_port']}", f"http://127.0.0.1:{ports['port']}/health"

    def batch(frame: Any) -> None:
        frame.to_csv(rows := folder / "rows.csv", index=False)
        words = "batch", rows, "--classifier", NAME, "--out", folder / "out.csv"
        command(*words, SCORER_TARGET=target, SCORER_API_KEY=key)
        assert pd.read_csv(folder / "out.csv")["scorer_error"].isna().all()
        (folder / "out.csv").unlink()

    def label(frame: Any) -> Any:
        labelled = scorer.label(frame, [NAME], progress=False)
        assert labelled["scorer_error"].isna().all()
        return labelled[f"{NAME}_answer"].tolist()

    seconds = defaultdict[str, list[Any]](list)
    with (
        scorer_server(["serve"], ports | {"fits": folder / "fits"}, health) as server,
        Scorer(target=target, api_key=key) as scorer,
    ):
        held_out = [example.state for example in test]
        answers = {"ours": label(pd.DataFrame(held_out)), "peer": ask_peer(peer, held_out)[0]}
        start = timed(server, partial(batch, pd.DataFrame({"text": held_out[:1]})))
        for _ in range(arguments.rounds):
            seconds["label"].append(timed(server, partial(label, frame := next(slices))))
            seconds["peer"].append([*ask_peer(peer, frame["text"].tolist())[1:], 0])
            seconds["batch"].append(whole := timed(server, partial(batch, next(slices))))
            seconds["batch, less its start"].append(whole - start)

    for name, given in answers.items():
        accuracy = np.mean(np.array(given) == labels(test))
        print(f"{name}: accuracy {accuracy:.1%} on {len(test)} held-out rows")
    for name, rounds in seconds.items():
        wall_ms, own_ms, client_ms = np.median(rounds, axis=0) * 1000 / arguments.rows
        ratios = [theirs[0] / ours[0] for theirs, ours in zip(seconds["peer"], rounds, strict=True)]
        print(
            f"{name}: {1000 / wall_ms:.0f} rows a second, {statistics.median(ratios):.2f} times "
            f"the peer ({min(ratios):.2f} to {max(ratios):.2f}); CPU for a row {own_ms:.2f} ms, "
            f"and {client_ms:.2f} in the client"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labelled", type=Path, help="JSON Lines of one choice; half are held out")
    parser.add_argument("texts", type=Path, help="CSV, with texts to label in its first column")
    parser.add_argument("--peer-python", default=sys.executable, help="It has the peer's packages")
    parser.add_argument("--peer-path", default="", help="Or this folder has, as a PYTHONPATH")
    parser.add_argument("--model", default="none", help="A language model to load beside it")
    parser.add_argument("--rows", type=int, default=2000, help="In each round")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    script = Path(__file__).with_name("classifier_peer.py")
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [arguments.peer_python, "-P", script, load_settings().encoder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": arguments.peer_path},
            text=True,
        ) as peer,
    ):
        compare(arguments, Path(folder), peer)


if __name__ == "__main__":
    main()
