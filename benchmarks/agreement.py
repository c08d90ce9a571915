"""`batch --agreement` against the model alone: python -m benchmarks.agreement --help"""

import argparse
import contextlib
import csv
import json
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from scipy.stats import binomtest

from scorer_service.api.answer_columns import cells_for
from scorer_service.api.asking import Asking
from scorer_service.api.session import Session
from scorer_service.api.sessions import connected
from scorer_service.api.workflows.batch import BatchJob, label_file
from scorer_service.cli.terminal import print_lines
from scorer_service.errors import ScorerError
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions

Rows = list[dict[str, str]]


@contextlib.contextmanager
def printing(total: int, done: int) -> Iterator[Callable[[int], None]]:
    start = time.perf_counter()

    def advance(rows: int) -> None:
        nonlocal done
        if (done := done + rows) % max(total // 40, 1) == 0:
            print(f"{done} of {total} rows, {time.perf_counter() - start:.0f} s", flush=True)

    yield advance


def ask_again(session: Session, asking: Asking, rows: Rows, column: str) -> list[dict[str, object]]:
    found = []
    for future in session.in_order(asking.request(row[column]) for row in rows):
        outcome = future.result()
        found.append({} if isinstance(outcome, ScorerError) else cells_for(outcome))
    return found


def main(arguments: argparse.Namespace, out: Path) -> None:
    text = arguments.questions.read_text()
    is_lines = arguments.questions.suffix == ".jsonl"
    questions = json.loads(text.splitlines()[0])["questions"] if is_lines else json.loads(text)
    id_, column = next(iter(questions)), arguments.column
    settings, asking = load_settings(model=arguments.model), Asking(questions)
    job = BatchJob(
        arguments.rows, out, questions, ReadOptions(), column, agreement=arguments.agreement
    )
    with connected(settings, asking.questions) as session:
        start = time.perf_counter()
        summary = label_file(
            job, settings, print_lines, printing, lambda *_: contextlib.nullcontext(session)
        )
        seconds = time.perf_counter() - start
        print_lines(summary.lines())
        with out.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row[f"{id_}_by"]]
        students = [row for row in rows if row[f"{id_}_by"] == "student"]
        share, last = len(students) / len(rows), [row[f"{id_}_by"] for row in rows[-1000:]]
        print(f"{seconds:.0f} s without loading, {len(rows) / seconds:.1f} rows a second")
        print(f"The student's share of {id_}: {share:.1%} of all rows")
        print(f"  {last.count('student') / len(last):.1%} of the file's last {len(last)}")
        if students and summary.agreement:
            late = len(rows) - summary.agreement.questions[id_].rows_asked_before
            print(f"  {len(students) / late:.1%} of the last {late} to be decided, all at once")
        print("Asking the model alone", flush=True)
        # Without a student's rows these are repeats, which a cache may speed up.
        audit = random.Random(0).sample(
            students or rows, min(arguments.audit, len(students or rows))
        )
        start = time.perf_counter()
        answers = ask_again(session, asking, audit, column)
        rate = len(audit) / (time.perf_counter() - start)
    if students:
        name = f"{id_}_answer"
        wrong = sum(row[name] != cells.get(name) for row, cells in zip(audit, answers, strict=True))
        low, high = binomtest(wrong, len(audit)).proportion_ci()
        print(
            f"{wrong} of {len(audit)} of the student's rows differ. Agreement over all rows: "
            f"{1 - share * wrong / len(audit):.1%} "
            f"(95% interval {1 - share * high:.1%} to {1 - share * low:.1%})"
        )
    print(f"The model alone: {rate:.1f} rows a second. Speed-up: {len(rows) / seconds / rate:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path, help="A CSV file with commas")
    parser.add_argument(
        "questions", type=Path, help="JSON, or JSON Lines whose first row has `questions`"
    )
    parser.add_argument("--column", default="text")
    parser.add_argument("--model")
    parser.add_argument("--agreement", type=float, default=0.95)
    parser.add_argument("--audit", type=int, default=400, help="The student's rows to ask again")
    parser.add_argument("--out", type=Path, help="A new .csv file, to keep the answers")
    with tempfile.TemporaryDirectory() as temporary:
        parsed = parser.parse_args()
        main(parsed, parsed.out or Path(temporary) / "labelled.csv")
