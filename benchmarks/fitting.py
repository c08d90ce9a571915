"""Fitted accuracy on new rows, beside an encoder with logistic regression, and beside SetFit.

python -m benchmarks.fitting LABELLED.jsonl[:TRAIN.csv]... --model ibm-granite/granite-4.0-350m

With no TRAIN.csv, the last rows of LABELLED.jsonl are the labels and the others are new.
"""

import argparse
import asyncio
import contextlib
import json
import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.api.rows.questions import check_questions
from scorer_service.fits.lookup import Fits
from scorer_service.judging.encoder import Encoder, vector_of
from scorer_service.judging.reading import Floats, Results
from scorer_service.models.encoder import load_encoder
from scorer_service.quality import observing
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import Fitter
from scorer_service.quality.metrics import measure
from scorer_service.quality.progress import Advance
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.service.served_model import ServedModel, load_model
from scorer_service.settings import Settings, load_settings
from scorer_service.tables.table import ReadOptions

PEER = "sentence-transformers/all-MiniLM-L6-v2"


def examples_in(path: Path) -> list[Example]:
    return [e for row in read_labelled(path, None, None, ReadOptions())[0] for e in row.examples]


async def vectors(encoder: Encoder, examples: list[Example]) -> Floats:
    texts = encoder.windows_of_each([example.state for example in examples])
    prompts = [window for text in texts for window in text]
    results = Results(zip(prompts, await encoder.engine.score(prompts, ""), strict=True))
    return np.array([vector_of(text, results) for text in texts])


def split(files: str, labels: int) -> tuple[list[Example], list[Example]]:
    """The rows to fit on, and the new ones."""
    test, _, train = files.partition(":")
    examples = examples_in(Path(test))
    if not train:
        return examples[-labels:], examples[:-labels]
    asked = check_questions(json.loads(Path(test).read_text().partition("\n")[0])["questions"])
    rows = read_labelled(Path(train), asked, "text", ReadOptions(), first_level=0)[0]
    return [row.examples[0] for row in rows[:labels]], examples


def with_setfit(train: list[Example], test: list[Example], path: str, iterations: int) -> str:
    given = {
        "encoder": Settings().encoder,
        "train": [example.state for example in train],
        "labels": [example.label for example in train],
        "test": [example.state for example in test],
        "expected": [example.label for example in test],
        "iterations": iterations,
    }
    command = [sys.executable, str(Path(__file__).with_name("setfit_peer.py"))]
    printed = subprocess.check_output(
        command,
        input=json.dumps(given),
        text=True,
        env=os.environ | {"PYTHONPATH": path},
        stderr=subprocess.DEVNULL,
    )
    return "SetFit {accuracy:.3f} in {seconds:.0f} s".format(**json.loads(printed.split("\n")[-2]))


async def run_task(
    model: ServedModel, peer: Encoder, files: str, arguments: argparse.Namespace
) -> tuple[float, float, float]:
    seconds = Counter[str]()

    @contextlib.contextmanager
    def timed(total: int, *, title: str = "") -> Iterator[Advance]:
        started = time.monotonic()
        yield lambda _: None
        seconds[title.split()[0]] += round(time.monotonic() - started)

    (train, test), started = split(files, arguments.labels), time.monotonic()
    [fitted] = await Fitter(model.evaluator, model.basis, train, Aim()).fit(timed)
    took = time.monotonic() - started
    answers = await observing.answer(replace(model.evaluator, fits=Fits([fitted.fit])), test)
    outcomes = list(map(Outcome, test, answers))
    new, passed = (
        measure(outcomes, Aim()),
        [o.correct for o in outcomes if not o.answer.needs_review],
    )
    plain = LogisticRegression(C=10).fit(await vectors(peer, train), [e.label for e in train])
    theirs = plain.score(await vectors(peer, test), [example.label for example in test])
    assert fitted.after
    print(
        f"{Path(files.partition(':')[0]).stem:<14}folds {fitted.after.accuracy:.3f}",
        f"calibration error {fitted.after.calibration_error:.3f}",
        f"new rows {new.accuracy:.3f}",
        f"peer {theirs:.3f}",
        f"in scope {fmean(not answer.out_of_scope for answer in answers):.0%}",
        f"unflagged {sum(passed)} right of {len(passed)}",
        fitted.chosen,
        f"{took:.0f} s {dict(seconds)}",
        sep=" | ",
        flush=True,
    )
    if arguments.setfit_path:
        print(with_setfit(train, test, arguments.setfit_path, arguments.iterations), flush=True)
    return fitted.after.accuracy, new.accuracy, theirs


async def main(model: ServedModel, peer: Encoder, arguments: argparse.Namespace) -> None:
    async with model.running():
        results = [await run_task(model, peer, files, arguments) for files in arguments.files]
    print("means: folds {:.3f} | new rows {:.3f} | peer {:.3f}".format(*np.mean(results, axis=0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model")
    parser.add_argument("--labels", type=int, default=200)
    parser.add_argument("--setfit-path", help="a folder with setfit and what it needs")
    parser.add_argument("--iterations", type=int, default=20, help="SetFit's pairs for each row")
    given = parser.parse_args()
    served = load_model(load_settings(model=given.model))
    asyncio.run(main(served, load_encoder(PEER, torch.device("cpu"), None, caches=False), given))
