"""Labels in users' files, as `eval` and `fit` read them."""

import json

import pytest

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.errors import SetupError
from scorer_service.tables.table import ReadOptions
from tests.bodies import NOUL, choice


def scale(*levels):
    return {"type": "score", "instructions": "How much?", "criteria": list(levels)}


MOOD = scale("calm", "annoyed", "angry", "very angry", "furious")
STARS = scale("1", "2", "3", "4", "5")


@pytest.fixture
def read(tmp_path):
    def read(form, question, values, *first_level):
        questions = tmp_path / "questions.json"
        questions.write_text(json.dumps({"q": question}))
        data = tmp_path / ("rows.csv" if form == "csv" else "rows.jsonl")
        if form == "csv":
            lines = ["text;q", *(f"hello;{value}" for value in values)]
        elif form == "flat":
            lines = [json.dumps({"text": "hello", "q": value}) for value in values]
        else:
            row = {"state": "hello", "questions": {"q": question}}
            lines, questions = [json.dumps(row | {"expected": {"q": v}}) for v in values], None
        data.write_text("\n".join(lines))
        rows, _ = read_labelled(data, questions, None, ReadOptions(), *first_level)
        return [row.examples[0].label for row in rows]

    return read


every_form = pytest.mark.parametrize("form", ["csv", "flat", "requests"])


@every_form
@pytest.mark.parametrize(
    ("question", "values", "labels"),
    [
        (choice("cat", "dog"), [" Cat ", "dog"], [0, 1]),
        (choice("1", "2", "03"), ["1.0", 2.0, 3], [0, 1, 2]),
        (choice("1.1", "1.10"), ["1.10", "1.1"], [1, 0]),
        (NOUL, [False, "TRUE", 0, "t"], [1, 0, 1, 0]),
        (NOUL, ["1.0", "", "0.0", "1,00", 0.0], [0, 1, 0, 1]),
        (MOOD, ["Angry", "calm"], [2, 0]),
        (MOOD, [3, "0", 1.0], [3, 0, 1]),
        (MOOD, [1, "angry", "5.0"], [0, 2, 4]),
        (STARS, ["1", "4"], [0, 3]),
        (STARS, [1, 5], [0, 4]),
        (scale("0", "1", "2"), [1, 2], [1, 2]),
        (scale("1.0", "2.0", "3.0"), ["2"], [1]),
        (scale("-2", "-1", "+1"), ["1"], [2]),
    ],
)
def test_labels_as_people_and_programs_write_them(read, form, question, values, labels):
    assert read(form, question, values) == labels


@pytest.mark.parametrize(
    ("form", "values"),
    [("csv", [1, 2, 3, 4]), ("flat", [1, 2, 3, 4]), ("requests", ["1.0", "calm", "furious", "4"])],
)
def test_a_scale_that_may_count_from_0_or_1_needs_to_be_told(read, form, values):
    with pytest.raises(SetupError, match=r"'annoyed' counted from 0 but 'calm'.*--first-level"):
        read(form, MOOD, values)
    assert [read(form, MOOD, values, first)[::3] for first in (0, 1)] == [[1, 4], [0, 3]]


def test_a_json_number_in_expected_is_an_index(read):
    assert read("requests", MOOD, [1, 4]) == [1, 4]


def test_a_json_number_may_be_an_index_or_a_numbered_levels_text(read):
    with pytest.raises(SetupError, match="--first-level"):
        read("requests", STARS, [1, 4])
    assert read("requests", STARS, [0, 4]) == [0, 4]
    assert [read("requests", STARS, [1, 4], first) for first in (0, 1)] == [[1, 4], [0, 3]]


def test_cells_that_spell_numbered_levels_are_never_shifted(read):
    assert read("csv", STARS, [1, 4], 0) == [0, 3]
    assert read("csv", scale("10", "20", "30"), [1, 3], 1) == [0, 2]


@pytest.mark.parametrize(
    ("question", "values", "first_level", "words"),
    [
        (choice("cat", "dog"), ["cow"], None, "line 2: q: the label 'cow'"),
        (NOUL, ["?"], None, "neither yes"),
        (NOUL, ["0.5"], None, "neither yes"),
        (NOUL, ["1,000"], None, "neither yes"),
        (MOOD, [0, 2, 5], None, "line 4: q: the label '5'.*line 2's '0'"),
        (MOOD, [0, 2.5], None, "line 3: q: the label '2.5'"),
        (MOOD, [1, 0], 1, "line 3: q: the label '0'"),
        (MOOD, [5], 0, "the label '5'"),
        (STARS, [0], None, "the label '0'"),
    ],
)
def test_other_labels_are_refused(read, question, values, first_level, words):
    with pytest.raises(SetupError, match=words):
        read("csv", question, values, first_level)


def test_one_column_does_not_show_how_another_counts(tmp_path):
    (tmp_path / "questions.json").write_text(json.dumps({"a": MOOD, "b": MOOD}))
    (tmp_path / "rows.csv").write_text("text,a,b\nhello,0,1\nbye,4,4\n")
    with pytest.raises(SetupError, match=r"line 2: b: .*--first-level"):
        read_labelled(tmp_path / "rows.csv", tmp_path / "questions.json", None, ReadOptions())


@pytest.mark.parametrize("form", ["flat", "nested"])
def test_a_list_of_one_label_is_that_label_and_an_empty_list_is_blank(read, form):
    assert read(form, MOOD, [["angry"], [], ["calm"]]) == [2, 0]
    with pytest.raises(SetupError, match=r"line 1.*list of several"):
        read(form, MOOD, [["angry", "calm"]])
