"""`scorer eval`, on scripted scores."""

import contextlib
import json

import pytest

from scorer_service.api.rows.labelled import read_labelled
from scorer_service.api.session import Session
from scorer_service.api.workflows import evaluate_files
from scorer_service.errors import SetupError
from scorer_service.settings import load_settings
from scorer_service.tables.table import ReadOptions
from tests.bodies import NOUL, ROOT, choice
from tests.processes import invoke, scorer
from tests.servers import KEY

EXAMPLE = ROOT / "examples/support"
QUESTIONS = ("--questions", EXAMPLE / "questions.json")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_eval_reads_json_lines_and_says_when_the_model_only_guesses(tmp_path, scripted):
    questions = {"[red]pet": choice("cat", "dog"), "late": NOUL}
    rows = [
        {"state": {"n": n}, "questions": questions, "expected": {"[red]pet": ["cat", "dog"][n % 2]}}
        for n in range(12)
    ]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    output = scorer(tmp_path, "eval", data, target=scripted.target, api_key=KEY).stdout
    for words in ("[red]pet", "0.500", "no better than guessing", "dog taken for cat (6)"):
        assert words in output
    assert "Skipped 12 answers that have no label" in output


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"state": "x", "questions": {"q": NOUL}}, "line 1 needs state, questions and"),
        ({"state": "x", "questions": {"q": NOUL}, "expected": {"r": True}}, "'r', which is not"),
        ({"state": "x", "questions": {"q": NOUL}, "expected": {"q": 2}}, "line 1: q: the label"),
        ({"state": "x", "questions": {"q": choice()}, "expected": {}}, "line 1: .*0 options"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, words):
    with pytest.raises(SetupError, match=words):
        read_labelled(write_rows(tmp_path / "rows.jsonl", [row]), None, None, ReadOptions())


def test_labels_never_reach_the_state(tmp_path):
    (tmp_path / "rows.csv").write_text("Subject;Body;Team\nHi;Charged twice;Billing\n")
    [row], [note] = read_labelled(tmp_path / "rows.csv", QUESTIONS[1], None, ReadOptions())
    assert row.examples[0].state == '{"Subject": "Hi", "Body": "Charged twice"}'
    assert "'Subject', 'Body'" in note


def test_eval_replaces_only_its_own_report(tmp_path, scripted):
    (tmp_path / "mine.html").write_text("mine")
    arguments = "eval", EXAMPLE / "messages.csv", *QUESTIONS, "--html"
    statuses = [
        invoke(tmp_path, *arguments, tmp_path / name, target=scripted.target, api_key=KEY).exit_code
        for name in ("mine.html", "report.html", "report.html")
    ]
    assert (statuses, (tmp_path / "mine.html").read_text()) == ([1, 0, 0], "mine")


def test_eval_takes_the_options_for_labels_and_headers(tmp_path, scripted):
    mood = {"type": "score", "instructions": "How upset?", "criteria": ["calm", "cross", "furious"]}
    (tmp_path / "mood.json").write_text(json.dumps({"mood": mood}))
    (tmp_path / "bare.csv").write_text("Thanks,1\nToo slow,2\n")
    (tmp_path / "survey.csv").write_text("text,mood\nYour text,Your mood\nThanks,1\nToo slow,2\n")

    def evaluate(name, *options):
        arguments = "eval", tmp_path / name, "--questions", tmp_path / "mood.json", "--json"
        return invoke(tmp_path, *arguments, *options, target=scripted.target, api_key=KEY)

    for given in (("bare.csv", "--no-header"), ("survey.csv", "--skip-rows", 1)):
        refused = evaluate(*given)
        assert (refused.exit_code, "--first-level" in refused.stderr) == (1, True)
        measured = json.loads(evaluate(*given, "--first-level", 1).stdout)["questions"]["mood"]
        assert (measured["rows"], measured["accuracy"]) == (2, 0.5)


def test_eval_compares_two_wordings_and_lists_options_and_wrong_rows(tmp_path, scripted, tokenizer):
    def scores(prompt):
        """The second wording knows a cat when it sees one."""
        text = tokenizer.decode(prompt.token_ids)
        return [-9, -1] if "Which pet?" in text and "<i>cat" in text else [-1, -9]

    scripted.engine.scores = scores
    (tmp_path / "rows.csv").write_text(
        "text,q\n" + "".join(f"<i>{p} {n},{p}\n" for n in range(8) for p in ("cat", "dog"))
    )
    (tmp_path / "a.json").write_text(json.dumps({"q": choice("dog", "cat")}))
    (tmp_path / "b.json").write_text(
        json.dumps({"q": choice("dog", "cat") | {"instructions": "Which pet?"}})
    )
    arguments = "eval", tmp_path / "rows.csv", "--questions", tmp_path / "a.json", "--json"
    more = "--against-questions", tmp_path / "b.json", "--html", tmp_path / "report.html"
    report = json.loads(
        invoke(tmp_path, *arguments, *more, target=scripted.target, api_key=KEY).stdout
    )

    paired = {"rows": 16, "only_first_right": 0, "only_second_right": 8, "p_value": 2 / 2**8}
    assert report["against"]["comparisons"]["q"] == paired
    options = [list(option.values()) for option in report["questions"]["q"]["options"]]
    assert options == [["dog", 8, 0.5, 1], ["cat", 8, None, 0]]
    assert [row["line"] for row in report["questions"]["q"]["wrong_rows"]] == list(range(2, 18, 2))
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("rows.csv", "Which?", "&lt;i&gt;cat 0", "is better"))
    assert "line 2 of rows.csv" in page


def test_wrong_rows_name_their_files(tmp_path, scripted):
    scripted.engine.scores = lambda _: [-1, -9]
    (asked := tmp_path / "q.json").write_text(json.dumps({"q": choice("dog", "cat")}))
    for path in (files := [tmp_path / "a.csv", tmp_path / "b.csv"]):
        path.write_text("text,q\nPurr,cat\nWoof,dog\n")
    result = invoke(
        tmp_path, "eval", *files, "--questions", asked, target=scripted.target, api_key=KEY
    )
    assert all(f"line 2 of {path.name}" in result.stdout for path in files)


def test_a_rival_model_gets_none_of_the_first_ones_settings(tmp_path, scripted, monkeypatch):
    def connected(settings, questions):
        adapters.append(settings.adapter)
        return contextlib.closing(
            Session(load_settings(target=scripted.target, SCORER_API_KEY=KEY))
        )

    adapters = []
    monkeypatch.setattr(evaluate_files, "connected", connected)
    (tmp_path / "rows.csv").write_text("text,team\nHi,billing\n")
    result = invoke(
        tmp_path, "eval", tmp_path / "rows.csv", *QUESTIONS, "--against-model", "b", adapter="mine"
    )
    assert (result.exit_code, adapters) == (0, ["mine", None])
