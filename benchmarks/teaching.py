"""A student of `fit --teach` beside its teacher: accuracy on people's labels, and rows a second.

python -m benchmarks.teaching TEST.jsonl[:TEXTS.csv]... --teach 1000

TEST has labelled requests with one question, and TEXTS a column `text`. With no TEXTS, the last
two thirds of TEST's states are the texts, and the rest are the test.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import polars as pl

from benchmarks.fitting import examples_in
from scorer_service import Scorer
from scorer_service.api.asking import Questions
from scorer_service.fits.fit import state_digest
from scorer_service.judging.questions import Kind
from scorer_service.quality.examples import Example, option_names

TIMED_ROWS = 1000


class Result(NamedTuple):
    teacher: float
    student: float
    agreement: float
    teacher_rows_per_s: float
    student_rows_per_s: float
    fit_s: float

    def __str__(self) -> str:
        speeds = f"{self.teacher_rows_per_s:.1f} and {self.student_rows_per_s:.0f} rows/s"
        return (
            f"accuracy: teacher {self.teacher:.3f}, student {self.student:.3f} | "
            f"agreement {self.agreement:.3f} | {speeds} "
            f"({self.student_rows_per_s / self.teacher_rows_per_s:.0f}x) | fit {self.fit_s:.0f} s"
        )


def answered(scorer: Scorer, texts: list[str], questions: Questions) -> tuple[list[str], float]:
    """With the rows a second. Unlike `evaluate`, it leaves out no near copy of a taught row."""
    started = time.perf_counter()
    found = scorer.label(pl.DataFrame({"text": texts}), questions, "text", progress=False)
    [column] = (name for name in found.columns if name.endswith("_answer"))
    return found[column].to_list(), len(texts) / (time.perf_counter() - started)


def accuracy(answers: list[str], test: list[Example]) -> float:
    def expected(example: Example) -> str:
        if example.question.kind is Kind.SCORE:
            return example.question.options[example.label].description
        return option_names(example.question)[example.label]

    return fmean(answer == expected(e) for answer, e in zip(answers, test, strict=True))


def spliced(texts: list[str], count: int) -> list[str]:
    """New texts of the usual length, from the halves of two others, so that no cache helps."""
    rng, made, known = random.Random(0), dict[str, None](), set(texts)
    for _ in range(100 * count):
        first, second = (text.split() for text in rng.sample(texts, 2))
        if (text := " ".join(first[: len(first) // 2] + second[len(second) // 2 :])) not in known:
            made[text] = None
        if len(made) == count:
            break
    if len(made) < count:
        raise SystemExit(f"{len(texts)} texts are too few to make {count} new ones from")
    return list(made)


def run(scorer: Scorer, task: str, teach: int) -> Result:
    path, _, csv = task.partition(":")
    test = examples_in(Path(path))
    questions: dict[str, Any] = json.loads(Path(path).read_text().partition("\n")[0])["questions"]
    if len({example.question for example in test}) > 1:
        raise SystemExit(f"{path} has more than one question")
    if csv:
        texts = pl.read_csv(csv, infer_schema=False)["text"].drop_nulls().to_list()
    else:
        test, texts = test[: len(test) // 3], [str(e.state) for e in test[len(test) // 3 :]]
    states = [str(example.state) for example in test]
    tested = set(map(state_digest, states))
    texts = [text for text in dict.fromkeys(texts) if state_digest(text) not in tested]
    random.Random(0).shuffle(texts)
    if len(texts) >= teach + TIMED_ROWS:
        new, texts = texts[:TIMED_ROWS], texts[TIMED_ROWS:]
    else:
        new = spliced(texts + states, TIMED_ROWS)

    teachers, teacher_speed = answered(scorer, states, questions)
    started = time.perf_counter()
    # Never live, so that a later task with the same question still meets the teacher.
    [made] = scorer.fit(
        pl.DataFrame({"text": texts}), questions, name=Path(path).stem, teach=teach, live=False
    ).values()
    fit_s = time.perf_counter() - started
    students, _ = answered(scorer, states, [made.title])
    result = Result(
        accuracy(teachers, test),
        accuracy(students, test),
        fmean(ours == theirs for ours, theirs in zip(students, teachers, strict=True)),
        teacher_speed,
        answered(scorer, new, [made.title])[1],
        fit_s,
    )
    rows = f"{made.model_labelled} taught, {len(test)} tested"
    print(f"{made.name:<14}{result} | {rows} | {made.method}", flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", metavar="TEST.jsonl[:TEXTS.csv]")
    parser.add_argument("--model")
    parser.add_argument("--teach", type=int, default=1000)
    parser.add_argument("--fits", type=Path, help="keeps the students and the model's results")
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Scorer(given.model, fits=given.fits or scratch) as loaded,
    ):
        results = [run(loaded, task, given.teach) for task in given.tasks]
    print(f"{'means':<14}{Result(*map(fmean, zip(*results, strict=True)))}")
