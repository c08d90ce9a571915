import json

import pytest

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.errors import SetupError
from scorer_service.tables.table import ReadOptions
from tests.tables.workbooks import save

QUESTIONS = {"late": {"type": "noul", "instructions": "Is it late?"}}


def read(tmp_path, rows, **how):
    (tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    path = save(tmp_path / "a.xlsx", [["text", "late"], *rows], **how)
    return read_labelled(path, tmp_path / "q.json", None, ReadOptions())


def test_a_merged_label_labels_each_of_its_rows(tmp_path):
    rows, _ = read(tmp_path, [["a", "yes"], ["b"], ["c", "no"]], merge=["B2:B3"])
    assert [row.examples[0].label for row in rows] == [0, 0, 1]


def test_a_formula_with_no_stored_value_costs_its_row_and_is_named(tmp_path):
    rows, notes = read(tmp_path, [["a", "yes"], ["=A2", "no"], ["c", "=B2"]])
    assert (len(rows), "Skipped 2 rows that cannot be read" in " ".join(notes)) == (1, True)
    with pytest.raises(SetupError, match="A2 is a formula with no stored value"):
        read(tmp_path, [["=B2", "no"]])


def test_a_state_with_half_a_character_is_not_scored(tmp_path):
    row = {"questions": QUESTIONS, "expected": {"late": True}}
    lines = (json.dumps({"state": state, **row}) for state in ("cut \ud83d", "whole"))
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    [kept], [note] = read_labelled(tmp_path / "a.jsonl", None, None, ReadOptions())
    assert (kept.request.state.text, "line 1" in note) == ("whole", True)


def test_a_corrected_file_is_refused_where_its_text_or_label_is_in_doubt(tmp_path):
    def corrected(content, column=None, **how):
        (path := tmp_path / "a.csv").write_text(content)
        [row], _ = read_labelled(path, questions, column, ReadOptions(), corrected=True, **how)
        return row.examples[0].state

    (questions := tmp_path / "q.json").write_text(json.dumps(QUESTIONS))
    with_id = "id,text,LATE_ANSWER,LATE_CONFIDENCE\n7,a,yes,1\n"
    with pytest.raises(SetupError, match="--whole-row"):
        corrected(with_id)
    assert corrected(with_id, "text") == "a"
    assert json.loads(corrected(with_id, whole_row=True)) == {"id": "7", "text": "a"}
    with pytest.raises(SetupError, match="line 2: 'late' and 'late_answer' disagree"):
        corrected("text,late,late_answer,late_confidence\na,no,yes,1\n")
