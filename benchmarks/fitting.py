"""Fitted accuracy on held-out rows, beside an encoder with logistic regression.

python -m benchmarks.fitting LABELLED.jsonl... --model ibm-granite/granite-4.0-350m
"""

import argparse
import asyncio
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.fits.lookup import Fits
from scorer_service.judging.encoder import Encoder, vector_of
from scorer_service.judging.reading import Floats, Results
from scorer_service.models.encoder import load_encoder
from scorer_service.quality import observing
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import Fitter
from scorer_service.quality.metrics import measure
from scorer_service.quality.result_cache import FILE, CachedEngine, ResultCache
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.service.served_model import ServedModel, load_model
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions

PEER = "sentence-transformers/all-MiniLM-L6-v2"


def examples_in(path: Path) -> list[Example]:
    return [e for row in read_labelled(path, None, None, ReadOptions())[0] for e in row.examples]


async def vectors(encoder: Encoder, examples: list[Example]) -> Floats:
    texts = encoder.windows_of_each([example.state for example in examples])
    prompts = [window for text in texts for window in text]
    results = Results(zip(prompts, await encoder.engine.score(prompts, ""), strict=True))
    return np.array([vector_of(text, results) for text in texts])


async def main(model: ServedModel, peer: Encoder, arguments: argparse.Namespace) -> None:
    results = []
    async with model.running():
        for path in arguments.files:
            examples = examples_in(path)
            test, train = examples[: -arguments.labels], examples[-arguments.labels :]
            [fitted] = await Fitter(model.evaluator, model.basis, train, Aim()).fit(lambda _: None)
            evaluator = replace(model.evaluator, fits=Fits([fitted.fit]))
            answers = await observing.answer(evaluator, test)
            new = measure(list(map(Outcome, test, answers)), Aim())
            plain = LogisticRegression(C=10).fit(
                await vectors(peer, train), [e.label for e in train]
            )
            theirs = plain.score(await vectors(peer, test), [example.label for example in test])
            assert fitted.after
            results.append((fitted.after.accuracy, new.accuracy, theirs))
            print(
                f"{path.stem:<14}folds {fitted.after.accuracy:.3f}",
                f"calibration error {fitted.after.calibration_error:.3f}",
                f"new rows {new.accuracy:.3f}",
                f"peer {theirs:.3f}",
                f"in scope {fmean(not answer.out_of_scope for answer in answers):.0%}",
                fitted.chosen,
                sep=" | ",
                flush=True,
            )
    print("means: folds {:.3f} | new rows {:.3f} | peer {:.3f}".format(*np.mean(results, axis=0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model")
    parser.add_argument("--labels", type=int, default=200, help="from the end; the rest are new")
    parser.add_argument("--cache", type=Path, help="a folder for the model's results")
    given = parser.parse_args()
    served = load_model(load_settings(model=given.model))
    if given.cache:
        engine, cache = served.evaluator.engine, ResultCache(given.cache / FILE)
        served.evaluator.engine = CachedEngine(engine, served.engine_digest, cache)
    asyncio.run(main(served, load_encoder(PEER, torch.device("cpu"), None, caches=False), given))
