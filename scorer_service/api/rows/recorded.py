"""Recorded requests as rows to label: JSON Lines, or a table like the output of `sample`."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from scorer_service.access.moments import utc_time
from scorer_service.access.recordings import Recording
from scorer_service.api.answer_columns import PARTS, VERDICT_PARTS, cells_for
from scorer_service.api.rows.entries import STATE, STATE_FORMAT, VERDICTS, without_version
from scorer_service.atomic_file import replacing
from scorer_service.errors import SetupError
from scorer_service.formats import system_one
from scorer_service.formats.json_bodies import Json, from_content
from scorer_service.tables import writer
from scorer_service.tables.table import ReadOptions, Row, Table, state_of
from scorer_service.v1 import scorer_pb2 as pb

VERDICT: dict[str, type] = {"classifier": str} | VERDICT_PARTS


def needed_review(recording: Recording) -> bool:
    answers = pb.EvaluateResponse.FromString(recording.response).answers
    return any(answer.verdict.needs_review for answer in answers)


def as_json(recording: Recording) -> Json:
    request = pb.EvaluateRequest.FromString(recording.request)
    response = pb.EvaluateResponse.FromString(recording.response)
    return {
        **_origin(recording),
        "state": from_content(request.state),
        "questions": {q.id: system_one.question_as_json(q) for q in request.questions},
        # Left empty: the model's own answers must not pass for labels.
        "expected": {question.id: None for question in request.questions},
        **system_one.from_rpc({}, response).model_dump(),
        VERDICTS: {a.id: _verdict(a) for a in response.answers if a.HasField("verdict")},
    }


def write_to_correct(out: Path, recordings: Callable[[], Iterable[Recording]]) -> int:
    """Return the number of rows. It reads the recordings again rather than hold them."""
    count = 0

    def rows() -> Iterator[tuple[Row, dict[str, object]]]:
        nonlocal count
        for count, recording in enumerate(recordings(), 1):
            row = Row(count, _origin(recording) | _state_cells(recording))
            writer.check_row(out, count, row)
            yield row, _answer_cells(recording)

    added = {name: type(cell) for _, cells in rows() for name, cell in cells.items()}
    if not count:
        raise SetupError(f"no recording was found, so {out} was not written")
    titles = {name: name for name in ("id", "time", "key", STATE, STATE_FORMAT)}
    writer.check_width(out, len(titles) + len(added))
    like = Table(Path(os.devnull), ReadOptions(), titles, lambda: (row for row, _ in rows()))
    with replacing(out) as draft:
        writer.write_table(draft, rows(), like, added)
    return count


def _origin(recording: Recording) -> dict[str, object]:
    time = utc_time(recording.created_at)
    return {"id": recording.request_id, "time": time, "key": recording.key_name}


def _verdict(answer: pb.Answer) -> dict[str, object]:
    return {name: getattr(answer.verdict, name) for name in VERDICT}


def _state_cells(recording: Recording) -> dict[str, object]:
    """A text that a table would change, or run as a formula, is written as a JSON string."""
    state = from_content(pb.EvaluateRequest.FromString(recording.request).state)
    is_plain = isinstance(state, str) and state_of({STATE: state}, STATE) == state
    if is_plain and not writer.FORMULA.match(str(state)) and "\0" not in state:
        return {STATE: state, STATE_FORMAT: "plain"}
    return {STATE: json.dumps(state, ensure_ascii=False), STATE_FORMAT: "json"}


def _answer_cells(recording: Recording) -> dict[str, object]:
    """A classifier's columns have its name, whichever version the caller pinned."""
    response = pb.EvaluateResponse.FromString(recording.response)
    names = [without_version(a.id) if a.HasField("verdict") else a.id for a in response.answers]
    found, uses, cells = cells_for(response), Counter(names), dict[str, object]()
    for name, answer in zip(names, response.answers, strict=True):
        parts = {part: found[key] for part in PARTS if (key := f"{answer.id}_{part}") in found}
        parts |= _verdict(answer) if answer.HasField("verdict") else {}
        prefix = name if uses[name] == 1 else answer.id
        cells |= {f"{prefix}_{part}": cell for part, cell in parts.items()}
    return cells
