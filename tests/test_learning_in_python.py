"""`Scorer.sample` and `Scorer.evaluate`, and the rules by which a frame's labels are read."""

import asyncio
import contextlib
import json
import re
import shutil
from dataclasses import replace

import pandas as pd
import polars as pl
import pytest

from scorer_service import AsyncScorer, NotFound, Scorer, SetupError
from scorer_service.api.rows.labelled import labelled_in_frame
from scorer_service.api.workflows.evaluate import Run, report_on
from scorer_service.fits.lookup import Fits
from scorer_service.judging.answers import Answer
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.service import served_model
from tests.bodies import NOUL, ROOT, choice
from tests.fits.samples import leaning
from tests.fits.test_teaching import engine  # noqa: F401
from tests.processes import invoke
from tests.servers import KEY, MODEL, ScriptedEngine, altered, running

PETS = {"pet": choice("cat", "dog")}
MOOD = {"type": "score", "instructions": "How upset?", "criteria": ["calm", "cross", "furious"]}
TEXTS = [
    *(f"My {pet} sleeps all day." for pet in ("cat", "kitten", "old cat", "tomcat")),
    *(f"The {bill} is overdue." for bill in ("invoice", "bill", "payment", "last invoice")),
]


def labels(frame, question, **options):
    rows, _ = labelled_in_frame(frame, {"q": question}, **options)
    return [row.examples[0].label for row in rows]


@pytest.fixture
def local(model, monkeypatch):
    """A scorer on scripted scores and the plain readout, which loads no encoder."""
    load = served_model.load_model

    def load_model(settings, language_model=True, fitting=False):
        return altered(model, engine=ScriptedEngine()) if language_model else load(settings, False)

    monkeypatch.setattr(served_model, "load_model", load_model)
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Scorer(MODEL, **settings))


@pytest.mark.filterwarnings("error:there is no folder")
def test_the_manuals_ten_lines(engine, tmp_path, monkeypatch, capsys):  # noqa: F811
    engine.reset()  # The language model has no opinion, so the real encoder decides.
    manual = (ROOT / "docs/python.md").read_text().partition("## Learning")[2]
    code = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[0]
    shutil.copytree(ROOT / "examples/support", tmp_path / "examples/support")
    monkeypatch.chdir(tmp_path)
    for name, value in {"MODEL": MODEL, "READOUT": "plain"}.items():
        monkeypatch.setenv(f"SCORER_{name}", value)
    exec(code, names := {})
    report = names["report"]
    assert len(list(filter(None, code.splitlines()))) <= 10
    assert (report["team"].rows, report.report.classifiers) == (60, ["team@1"])
    assert report["team"].accuracy > 0.7
    assert "Left out 40 answers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("question", "column", "expected"),
    [
        (NOUL, pd.Series([True, False, True]), [0, 1, 0]),
        (NOUL, pd.Series([True, None, False], dtype="boolean"), [0, 1]),
        (NOUL, pd.Series([1.0, float("nan"), 0.0]), [0, 1]),
        (NOUL, pl.Series([1.0, float("nan"), None]), [0]),
        (PETS["pet"], pd.Series(["Dog", None, "cat"], dtype="category"), [1, 0]),
        (PETS["pet"], pl.Series(["dog", None, "cat"], dtype=pl.Categorical), [1, 0]),
        (MOOD, pd.Series(["furious", "calm", ""]), [2, 0]),
        (MOOD, pd.Series([3.0, None, 1.0]), [2, 0]),
    ],
)
@pytest.mark.parametrize("name", ["q", "label"])
def test_a_frames_labels_follow_the_rules_for_files(question, column, expected, name):
    library = pd if isinstance(column, pd.Series) else pl
    assert labels(library.DataFrame({"text": list("abc"), name: column}), question) == expected


def test_a_frames_errors_name_its_row_and_the_keyword():
    frame = pd.DataFrame({"text": ["a", "b"], "q": [1, 2]})
    with pytest.raises(SetupError, match=r"the frame: row 0: q: .* first_level=1"):
        labels(frame, MOOD)
    assert labels(frame, MOOD, first_level=1) == [0, 1]
    with pytest.raises(SetupError, match="not a list"):
        labels(["a"], MOOD)


@pytest.mark.parametrize("library", [pd, pl])
def test_a_sample_is_varied_and_can_be_corrected(local, library):
    frame = library.DataFrame({"text": TEXTS})
    if library is pd:
        frame.index = list("hgfedcba")
    picked = local().sample(frame, PETS, rows=2, progress=False)
    assert (type(picked), list(picked.columns)) == (
        type(frame),
        ["text", "pet_answer", "pet_confidence"],
    )
    assert sorted(text[:3] for text in picked["text"]) == ["My ", "The"]
    if library is pd:
        assert picked["text"].equals(frame["text"][picked.index])
    with pytest.raises(SetupError, match="pass corrected=True"):
        labelled_in_frame(picked, PETS)
    rows, _ = labelled_in_frame(picked, PETS, corrected=True)
    assert [(e.state, e.place) for row in rows for e in row.examples] == [
        (text, f"row {n}") for n, text in enumerate(picked["text"])
    ]


def test_sample_says_when_it_cannot_vary_the_rows(local, tmp_path):
    thai = pd.DataFrame({"text": ["ฉันต้องการขอคืนเงินค่าสินค้า", "พัสดุของฉันยังมาไม่ถึงเลย"]})
    with pytest.raises(SetupError, match=r"cannot read 2 of .*SCORER_ENCODER=.*multilingual"):
        local().sample(thai, PETS, rows=1, progress=False)
    thai.to_csv(rows := tmp_path / "rows.csv", index=False)
    (asked := tmp_path / "q.json").write_text(json.dumps(PETS))
    arguments = "sample", rows, "--questions", asked, "--rows", 1, "--out", tmp_path / "out.csv"
    assert "Wrote 1 random rows" in invoke(tmp_path, *arguments, encoder="none").output


def test_evaluate_against_a_server(scripted):
    scripted.engine.scores = lambda _: [-1, -9]
    frame = pl.DataFrame({"text": list("abcd"), "pet": ["cat", "dog", "cat", None]})
    given = {"target": scripted.target, "api_key": KEY}

    async def in_a_loop():
        async with AsyncScorer(**given) as scorer:
            return await scorer.evaluate(frame, PETS, progress=False)

    with Scorer(**given) as scorer:
        report = scorer.evaluate(frame, PETS, progress=False)
        with pytest.raises(SetupError, match="recall is for yes-or-no"):
            scorer.evaluate(frame, PETS, recall=0.9)
        with pytest.raises(SetupError, match="in this process"):
            scorer.sample(frame, PETS)
    assert (report["pet"].accuracy, report["pet"].wrong_rows[0].line) == (2 / 3, 1)
    assert report.notes == ["Skipped 1 answers that have no label."]
    assert "0.667" in repr(report)
    assert asyncio.run(in_a_loop()) == report


def test_evaluate_says_what_a_classifiers_own_flags_let_pass():
    rows, _ = labelled_in_frame(
        pd.DataFrame({"text": list("abcd"), "q": [True, True, True, False]}), {"q": NOUL}
    )
    examples = [row.examples[0] for row in rows]
    yeses, flagged = [0.9, 0.1, 0.4, 0.8], [False, False, True, False]
    outcomes = [Outcome(e, Answer((y, 1 - y), 1)) for e, y in zip(examples, yeses, strict=True)]
    run = Run("model", ["q@1"], set(), outcomes, dict(zip(map(id, examples), flagged, strict=True)))
    [note] = report_on([run], Aim(), "rows", []).notes
    assert "flagged 1 of 4 answers, and let 2 wrong ones pass. It missed 1 of 3 true" in note


def test_a_classifier_brings_its_own_question(model, tmp_path):
    first = leaning(names=("z", "a"), question_id="desk")
    second = replace(leaning(names=("b", "c"), question_id="desk"), version=2)
    fits = Fits([second], [first, second])
    old = pd.DataFrame({"text": ["x", "y", "w"], "desk": ["z", "z", "a"]})
    with (
        running(altered(model, engine=ScriptedEngine(), fits=fits)) as service,
        Scorer(target=service.target, api_key=KEY) as scorer,
    ):
        pinned = scorer.evaluate(old, ["team@1"], progress=False)["team"]
        assert [(option.option, option.rows) for option in pinned.options] == [("z", 2), ("a", 1)]
        assert "flagged 3 of 3" in scorer.evaluate(old, ["team@1"], progress=False).notes[-1]
        with pytest.raises(SetupError, match="is not one of b, c"):
            scorer.evaluate(old, ["team"], progress=False)
        with pytest.raises(NotFound):
            scorer.evaluate(old, ["team@3"], progress=False)
        old.to_csv(rows := tmp_path / "rows.csv", index=False)
        arguments = "eval", rows, rows, "--classifier", "team@1", "--json"
        result = invoke(tmp_path, *arguments, target=service.target, api_key=KEY)
    measured = json.loads(result.stdout)["questions"]["team"]
    assert (measured["rows"], measured["accuracy"]) == (6, pinned.accuracy)
