"""The columns that `batch` and `sample` add to a table, and that `eval` and `fit` know again."""

from collections.abc import Iterable

REVIEW, ERROR = "needs_review", "scorer_error"
PARTS = ("answer", "confidence", "score")


def answer_column(question_id: str) -> str:
    return f"{question_id}_answer"


def probability_column(question_id: str, option: str) -> str:
    return f"{question_id}_p_{option}"


def added_columns(titles: Iterable[str]) -> set[str]:
    """Among these, the ones that we added for any question. They are no part of a row's text."""
    titles = set(titles)
    ids = [t.removesuffix("_answer") for t in titles if t.endswith("_answer")]
    ids = [id_ for id_ in ids if f"{id_}_confidence" in titles]
    named = {REVIEW, ERROR, *(f"{id_}_{part}" for id_ in ids for part in PARTS)} if ids else set()
    prefixes = tuple(probability_column(id_, "") for id_ in ids)
    return {title for title in titles if title in named or title.startswith(prefixes)}
