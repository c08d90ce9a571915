"""How much of what is caught alone a scan still catches inside harmless text, and its false alarms.

python -m benchmarks.scanning YES_NO.jsonl... --harmless YES_NO.jsonl [--fit 200]

The harmless text is the rows of --harmless that are labelled no, one to a line. With --fit, a
classifier is made from each file's last rows first, and those are used for nothing else.
"""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd  # type: ignore[import-untyped]

from scorer_service import Scorer
from scorer_service.quality.result_cache import CachedEngine, ResultCache
from scorer_service.service.served_model import ServedModel


def rows_of(path: Path) -> list[tuple[str, bool]]:
    rows = map(json.loads, path.read_text().splitlines())
    return [(row["state"], *row["expected"].values()) for row in rows]


def buried(text: str, pool: list[str], length: float, rng: random.Random) -> tuple[str, range]:
    """With the place of `text`."""
    lines: list[str] = []
    while sum(map(len, lines)) < length:
        lines.append(rng.choice(pool))
    lines.insert(place := rng.randint(0, len(lines)), text)
    start = sum(len(line) + 1 for line in lines[:place])
    return "\n".join(lines), range(start, start + len(text))


def measure(scorer: Scorer, path: Path, given: argparse.Namespace) -> None:
    [question] = json.loads(path.read_text().partition("\n")[0])["questions"].values()
    asked, rng, rows = {path.stem: question}, random.Random(given.seed), rows_of(path)
    fitted_on = rows[len(rows) - given.fit :]
    if fitted_on:
        frame = pd.DataFrame(fitted_on, columns=["text", path.stem])
        print(scorer.fit(frame, asked, column="text", progress=False)[path.stem].method)
    used = {text for text, _ in fitted_on}
    pool = [text for text, yes in rows_of(given.harmless) if not yes and text not in used]
    cases = [text for text, yes in rows if yes and text not in used][: given.singles]

    def answers(texts: list[str], scan: bool) -> list[Any]:
        return [found[path.stem] for found in scorer.ask_many(texts, asked, scan=scan)]

    caught = [t for t, a in zip(cases, answers(cases, False), strict=True) if a.noul > 0.5]
    alarms = [answer.noul > 0.5 for answer in answers(pool[: given.singles], False)]
    print(f"{path.stem} alone: caught {len(caught)} of {len(cases)}, alarms {_share(alarms)}")
    for times, count in zip((10, 100), given.documents, strict=True):
        started, length = time.monotonic(), times * fmean(map(len, cases))
        documents = [buried(text, pool, length, rng) for text in caught[:count]]
        found = answers([text for text, _ in documents], True)
        hits = [
            answer.noul > 0.5 and not set(place).isdisjoint(range(*answer.span))
            for answer, (_, place) in zip(found, documents, strict=True)
        ]
        harmless = [buried(rng.choice(pool), pool, length, rng)[0] for _ in range(count)]
        alarms = [answer.noul > 0.5 for answer in answers(harmless, True)]
        print(
            f"{path.stem} in {times} times: still caught {_share(hits)}, alarms {_share(alarms)}",
            f"({time.monotonic() - started:.0f} s)",
            flush=True,
        )


async def remember(folder: Path, served: ServedModel) -> None:
    """The documents repeat their harmless lines, and each need be computed only once."""
    cache = ResultCache(folder / "scans.sqlite")
    served.evaluator.engine = CachedEngine(served.evaluator.engine, "", cache)


def _share(found: list[bool]) -> str:
    return f"{sum(found)} of {len(found)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--harmless", type=Path, required=True)
    parser.add_argument("--model")
    parser.add_argument("--fit", type=int, default=0, metavar="ROWS")
    parser.add_argument("--singles", type=int, default=40)
    parser.add_argument("--documents", type=int, nargs=2, default=[40, 20], help="at 10 and 100")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as fits, Scorer(arguments.model, fits=fits) as opened:
        opened.session.run(partial(remember, Path(fits)))
        for file in arguments.files:
            measure(opened, file, arguments)
