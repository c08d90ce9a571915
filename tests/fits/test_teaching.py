"""`fit --teach`. The teacher's scores are scripted, and the encoder is real."""

import asyncio
import json
import math
import re
import tracemalloc
from dataclasses import replace

import pandas as pd
import pytest

from scorer_service import AsyncScorer, Scorer, SetupError
from scorer_service.api.rows.labelled import file_source, frame_source
from scorer_service.api.rows.questions import check_questions
from scorer_service.api.rows.training import read_training
from scorer_service.fits.fit import Figures
from scorer_service.judging.answers import Answer
from scorer_service.models import loading
from scorer_service.models.loaded import LoadedModel
from scorer_service.models.source import ModelSource
from scorer_service.quality import promotion, report
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import Fitted
from scorer_service.quality.metrics import measure
from scorer_service.quality.thresholds import Aim, Outcome
from scorer_service.tables.table import ReadOptions
from tests.bodies import NOUL, choice
from tests.fits.samples import leaning
from tests.processes import invoke
from tests.servers import MODEL, ScriptedEngine, altered

TEAM = {"team": choice("a", "b", "c")}
WORDS = re.findall(
    r"\w+",
    "garden window planet doctor silver market bridge forest engine pocket winter castle "
    "ribbon temple jacket harbour candle mirror tunnel basket",
)
TEXTS = [
    f"{start} {word} {WORDS[place - step]}"
    for step, start in enumerate(["my cat:", "pay tax:"], 1)
    for place, word in enumerate(WORDS)
]
CLAIMS_TO_BE_RIGHT = re.compile(r"(?<!measures )accuracy|right|precision|true yes")


def inbox(texts=TEXTS):
    return pd.DataFrame({"text": texts})


def labelled(texts):
    return inbox(texts).assign(team=["a" if "cat" in text else "b" for text in texts])


@pytest.fixture
def engine(blending, tokenizer, monkeypatch):
    """It answers a for a text about a cat, and else b."""
    engine = ScriptedEngine()

    def scores(prompt):
        is_cat = "my cat" in tokenizer.decode([*prompt.shared, *prompt.own])
        return list(map(math.log, [0.8, 0.1, 0.1] if is_cat else [0.1, 0.8, 0.1]))

    def load(settings, live, fitting):
        readouts = altered(blending, engine=engine).evaluator.readouts
        source = ModelSource(MODEL, "m")
        return LoadedModel(source, readouts, engine, blending.basis, "d", 2**18, "a script")

    async def stay_open():
        """Other tests share the encoder."""

    engine.scores = scores
    monkeypatch.setattr(loading, "load", load)
    monkeypatch.setattr(blending.evaluator.readouts.encoder.engine, "aclose", stay_open)
    return engine


@pytest.fixture
def scorer(engine, tmp_path):
    with Scorer(MODEL, fits=tmp_path, readout="plain") as opened:
        yield opened


def test_a_student_learns_the_models_answers_and_serves_without_it(scorer, engine):
    results = scorer.fit(inbox(TEXTS * 2), TEAM, teach=30)
    team = results["team"]
    assert (team.model_labelled, team.people_labelled, len(engine.prompts)) == (30, 0, 30)
    assert (team.live, team.accuracy, team.after, team.agreement) == (True, None, None, 1)
    assert "the model never answered c in 30 rows" in repr(results)
    assert not CLAIMS_TO_BE_RIGHT.search(repr(results))
    answers = scorer.ask_many(["my cat: lake road", "pay tax: lake road"], ["team"])
    assert ([found["team"].choice for found in answers], len(engine.prompts)) == (["a", "b"], 30)

    # The model teaches again, not the live student, and only what the cache lacks.
    assert scorer.fit(inbox(), TEAM, teach=1000)["team"].model_labelled == 40
    assert len(engine.prompts) == 40


def test_a_taught_version_stays_behind_one_with_more_of_peoples_labels(scorer):
    assert scorer.fit(labelled(TEXTS[8:32]), TEAM, teach=20)["team"].accuracy == 1
    fewer = scorer.fit(pd.concat([inbox(), labelled(TEXTS[18:22])]), TEAM, teach=20)["team"]
    assert fewer.why_not_live == "team@1 was made from 24 of people's labels, and this one from 4"
    both = scorer.fit(pd.concat([inbox(), labelled(TEXTS[8:32])]), TEAM, teach=20)["team"]
    assert (both.live, both.people_labelled, both.model_labelled) == (True, 24, 16)


def test_a_teacher_with_one_answer_gives_no_live_version(scorer, engine):
    engine.scores = lambda _: [-0.1, -3]
    asked = {"spam": {"type": "noul", "instructions": "Is it spam?"}}
    results = scorer.fit(inbox(), asked, teach=20)
    assert results["spam"].why_not_live == "all of its rows are labelled yes"
    assert "the model never answered no" in repr(results)


def test_the_asyncio_twin_teaches_and_skips_what_is_too_long(engine, tmp_path):
    async def fit():
        async with AsyncScorer(MODEL, fits=tmp_path, readout="plain") as scorer:
            return await scorer.fit(inbox([*TEXTS, "long " * 20000]), TEAM, teach=50)

    results = asyncio.run(fit())
    assert results["team"].model_labelled == 40
    assert re.search("Skipped 1 texts that are too long.*row 40", repr(results))


def test_what_cannot_be_taught_is_refused_before_the_model_labels(scorer, engine, tmp_path):
    greek = inbox([f"καλημέρα κόσμε {'αβγδεζηθικλμνξοπρστυφχψω'[n] * 5}" for n in range(24)])
    for frame, options, words in (
        (inbox(), {"teach": 19}, "^teach takes a number of rows, 20 or more"),
        (inbox(), {"teach": 0}, "20 or more"),
        (inbox(TEXTS[:5]), {"teach": 20}, "too few rows"),
        (inbox([" "]), {"teach": 20}, "no text to learn from"),
        (greek, {"teach": 20}, "cannot read"),
    ):
        with pytest.raises(SetupError, match=words):
            scorer.fit(frame, TEAM, **options)
    inbox().to_csv(data := tmp_path / "inbox.csv", index=False)
    command = "fit", data, "--out", tmp_path, "--teach", 20
    assert "cannot be none" in invoke(tmp_path, *command, encoder="none").output
    for flag in ("--equally-common", "--type-temperature"):
        assert "cannot go with" in invoke(tmp_path, *command, flag).output
    assert engine.prompts == []


def test_the_commands_say_whose_labels_they_were_and_never_call_it_accuracy(engine, tmp_path):
    (questions := tmp_path / "q.json").write_text(json.dumps(TEAM))
    inbox().to_csv(tmp_path / "inbox.csv", index=False)
    labelled(TEXTS[18:22]).to_csv(tmp_path / "labels.csv", index=False)
    files, fits = (tmp_path / "inbox.csv", tmp_path / "labels.csv"), tmp_path / "fits"
    options = "--questions", questions, "--teach", 30, "--out", fits
    output = invoke(tmp_path, "fit", *files, *options, model=MODEL, readout="plain").output
    origin = f"team@1 was made from 30 rows that {MODEL} labelled, and 4 that people did."
    assert (origin in output, "agreement (95% interval)" in output) == (True, True)
    assert not CLAIMS_TO_BE_RIGHT.search(output.replace(str(tmp_path), ""))

    table = invoke(tmp_path, "fits", "list", fits=fits).output
    assert origin in table
    assert re.search(r"34 +│ - +│ 1\.000", table)
    [listed] = json.loads(text := invoke(tmp_path, "fits", "list", "--json", fits=fits).stdout)
    assert (listed["people_labelled"], listed["model_labelled"]) == (4, 30)
    assert (listed["figures"]["agreement"], CLAIMS_TO_BE_RIGHT.search(text)) == (1, None)


@pytest.mark.parametrize("asked", [NOUL, choice("a", "b")])
@pytest.mark.parametrize(("rows", "every"), [(20, 99), (400, 99), (400, 3)])
def test_no_finding_about_a_student_says_right(asked, rows, every):
    question = check_questions({"q": asked})["q"].question
    sure = Answer((0.9, 0.1), 1), Answer((0.1, 0.9), 1)
    outcomes = [
        Outcome(Example(n, "q", str(n), question, n % 2), sure[(n + (n % every == 0)) % 2])
        for n in range(rows)
    ]
    metrics = measure(outcomes, Aim())
    assert CLAIMS_TO_BE_RIGHT.search(" ".join(report.findings(metrics)))
    words = [*report.figures(metrics, taught=True), *report.findings(metrics, taught=True)]
    assert not CLAIMS_TO_BE_RIGHT.search(" ".join(words))


@pytest.mark.parametrize(
    ("new_is_taught", "live_is_taught", "reason"),
    [
        (False, False, "its held-out accuracy is 0.50, and that of team@1 is 0.99"),
        (True, True, "its held-out agreement is 0.50, and that of team@1 is 0.99"),
        (True, False, None),
        (False, True, None),
    ],
)
def test_agreement_is_never_compared_with_accuracy(
    model, monkeypatch, new_is_taught, live_is_taught, reason
):
    fit = leaning(row_hashes=frozenset(map(str, range(40))))
    fit = replace(fit, name="team", correction=replace(fit.correction, method="head"))
    odds = (1, *[0] * (len(fit.question.options) - 1))
    examples = [
        Example(n, "team", str(n), fit.question, n % 2, taught=odds if new_is_taught else None)
        for n in range(40)
    ]
    outcomes = [Outcome(example, Answer(odds, 1)) for example in examples]
    new = replace(fit, model_labelled=40 * new_is_taught)
    figures = Figures(100, 0.99, 0, 0, 0.9, None)
    live = replace(fit, model_labelled=40 * live_is_taught, figures=figures)
    monkeypatch.setattr(type(live), "was_made_from", lambda *_: True)
    fitted = Fitted(new, "", None, measure(outcomes, Aim()), outcomes)
    assert asyncio.run(promotion.why_worse(model.evaluator, fitted, live)) == reason


def drawn(frame, count, questions=TEAM):
    return read_training([frame_source(frame, questions, None, False, True)], None, count)


def test_the_sample_is_of_distinct_texts_without_a_label_for_that_question():
    texts = [f"text {n}" for n in range(1000)]
    rows = pd.concat([inbox(texts + ["Text  0"] * 5000), labelled(texts[:500])])
    found = drawn(rows, 100, TEAM | {"urgent": NOUL})
    team, urgent = (
        {int(e.state.split()[1]) for e in found.to_teach if e.name == id_}
        for id_ in ("team", "urgent")
    )
    assert (len(found.examples), len(team), len(urgent)) == (500, 100, 100)
    assert (min(team) >= 500, 35 < sum(n < 500 for n in urgent) < 65) == (True, True)
    assert {int(e.state[5:]) for e in drawn(inbox(texts[:499:-1]), 100).to_teach} == team


def test_no_label_or_suggestion_reaches_the_text():
    found = drawn(inbox().assign(team_answer="a", label="b"), 20, TEAM | {"urgent": NOUL})
    assert (found.examples, {e.state for e in found.to_teach} <= set(TEXTS)) == ([], True)
    assert "pass --corrected" in found.notes[0]


def test_requests_and_recordings_need_no_labels(tmp_path):
    recorded = {"expected": {"team@1": None}, "verdicts": {"team@1": {"classifier": "team"}}}
    lines = [
        {"state": "one", "questions": TEAM | {"other": NOUL}},
        {"state": "two", "questions": {"team@1": choice("a", "b")}} | recorded,
        {"state": "three", "questions": TEAM, "expected": {"team": "b"}},
    ]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))

    def read(questions):
        source = file_source(path, questions, None, ReadOptions(), False, False, True)
        found = read_training([source], None, 20)
        assert [example.state for example in found.examples] == ["three"]
        return {(e.name, e.state, len(e.question.options)) for e in found.to_teach}

    assert read(None) == {("team", "one", 3), ("other", "one", 2), ("team", "two", 2)}
    assert read(check_questions(TEAM)) == {("team", "one", 3), ("team", "two", 3)}


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(rows):
        path = tmp_path / f"{rows}.txt"
        path.write_text("".join(f"text {n} {'x' * 200}\n" for n in range(rows)))
        how = check_questions(TEAM), None, ReadOptions(no_header=True), False, False, True
        source = file_source(path, *how)
        tracemalloc.start()
        try:
            assert len(read_training([source], None, 20).to_teach) == 20
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(5000) < peak(1000) + 100_000
