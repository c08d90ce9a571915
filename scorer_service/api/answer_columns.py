"""The columns that answers add to a table or a frame. `eval` and `fit` know them again."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from scorer_service.formats.json_bodies import by_level, by_name, from_content
from scorer_service.tables.spans import offset_in, spanned_text
from scorer_service.v1 import scorer_pb2 as pb

REVIEW, ERROR, BY = "needs_review", "scorer_error", "by"
PARTS: dict[str, type] = {"answer": str, "confidence": float, "score": float}
VERDICT_PARTS: dict[str, type] = {"version": int, "needs_review": bool, "out_of_scope": bool}
SPAN_PARTS: dict[str, type] = {"span_start": int, "span_stop": int, "span_field": str}
# Faults of one row, and whether another try would meet them again. Any other stops a run.
ROW_FAULTS: dict[str, bool] = {
    "INVALID_REQUEST": True,
    "TOO_MANY_TOKENS": True,
    "REQUEST_TOO_LARGE": True,
    "ENGINE_FAILURE": False,
    "OUT_OF_MEMORY": False,
    "DEADLINE_EXCEEDED": False,
}


def columns_for(
    questions: Iterable[pb.Question],
    probabilities: bool = False,
    by: bool = False,
    spans: bool = False,
) -> dict[str, type]:
    """Each column's name and type. Only a classifier's answers tell what its options are."""
    columns: dict[str, type] = {}
    for question in questions:
        is_named = question.HasField("classifier")
        for part, kind in (PARTS | VERDICT_PARTS if is_named else PARTS).items():
            if part != "score" or is_named or question.HasField("score"):
                columns[f"{question.id}_{part}"] = kind
        if spans:
            columns |= {f"{question.id}_{part}": kind for part, kind in SPAN_PARTS.items()}
        if by:
            columns[f"{question.id}_{BY}"] = str
        if probabilities and not is_named:
            columns |= {probability_column(question.id, o): float for o in option_names(question)}
    return columns


def option_names(question: pb.Question) -> list[str]:
    """A scale's levels go by number."""
    levels = map(str, range(len(question.score.levels)))
    return [*(option.name for option in question.choice.options), *levels] or ["yes", "no"]


def cells_for(
    response: pb.EvaluateResponse,
    probabilities: bool = False,
    by_student: Collection[str] | None = None,
) -> dict[str, object]:
    """May hold more than the questions have columns for. `by_student` has question ids."""
    cells: dict[str, object] = {}
    for answer in response.answers:
        shares, parts = _shares_and_parts(answer)
        parts |= {name: getattr(answer.verdict, name) for name in VERDICT_PARTS}
        if answer.HasField("span"):
            span = answer.span
            field = span.field if span.HasField("field") else None
            parts |= zip(SPAN_PARTS, (span.start, span.stop, field), strict=True)
        if by_student is not None:
            parts[BY] = "student" if answer.id in by_student else "model"
        cells |= {f"{answer.id}_{part}": value for part, value in parts.items()}
        if probabilities:
            cells |= {probability_column(answer.id, o): round(p, 6) for o, p in shares.items()}
    return cells


def spans_in_row(
    found: Mapping[str, Any],
    questions: Iterable[pb.Question],
    row: Mapping[str, object],
    column: str | None,
    as_written: Callable[[str, int], int] = lambda _, offset: offset,
) -> dict[str, int]:
    """The starts and stops of `cells_for`, counted in the row's cells and not in the state."""
    moved = {}
    for question in questions:
        start, stop, field = (f"{question.id}_{part}" for part in SPAN_PARTS)
        if start in found and (text := spanned_text(row, column, found[field])):
            for name in (start, stop):
                moved[name] = as_written(text, offset_in(text, found[name]))
    return moved


def _shares_and_parts(answer: pb.Answer) -> tuple[dict[str, float], dict[str, object]]:
    choice, score, sides = answer.choice, answer.score, answer.yes_no
    if answer.HasField("choice"):
        return by_name(choice), {"answer": choice.choice, "confidence": round(choice.confidence, 4)}
    if answer.HasField("yes_no"):
        side, confidence = "yes" if sides.yes >= sides.no else "no", abs(sides.yes - sides.no)
        return {"yes": sides.yes, "no": sides.no}, {
            "answer": side,
            "confidence": round(confidence, 4),
        }
    level = from_content(score.legend[list(score.probabilities).index(max(score.probabilities))])
    text = level if isinstance(level, str) else json.dumps(level, ensure_ascii=False)
    figures = {"confidence": round(score.confidence, 4), "score": round(score.score, 4)}
    return by_level(score), {"answer": text, **figures}


def near_misses(response: pb.EvaluateResponse) -> set[str]:
    """A note for each question that nearly had a classifier."""
    return {
        f"{answer.id!r} got unfitted answers, "
        f"as its words differ from those of {answer.near_miss!r}."
        for answer in response.answers
        if answer.near_miss
    }


def answer_column(question_id: str) -> str:
    return f"{question_id}_answer"


def probability_column(question_id: str, option: str) -> str:
    return f"{question_id}_p_{option}"


def added_columns(titles: Iterable[str]) -> set[str]:
    """Among these, the ones that we added for any question. They are no part of a row's text."""
    lower = {title: title.casefold() for title in titles}
    ids = [t.removesuffix("_answer") for t in lower.values() if t.endswith("_answer")]
    ids = [id_ for id_ in ids if f"{id_}_confidence" in lower.values()]
    parts = *PARTS, *VERDICT_PARTS, *SPAN_PARTS, BY
    named = {REVIEW, ERROR, *(f"{id_}_{part}" for id_ in ids for part in parts)} if ids else set()
    prefixes = tuple(probability_column(id_, "") for id_ in ids)
    return {title for title, t in lower.items() if t in named or t.startswith(prefixes)}
