"""What fits do to served answers."""

import contextlib
import dataclasses
import json
import math
import warnings

import numpy as np
import pandas as pd
import pytest

from scorer_service import Scorer
from scorer_service.fits.fit import Correction, Figures, Method
from scorer_service.fits.lookup import Fits
from scorer_service.judging.questions import Kind, Request
from scorer_service.service.evaluator import Temperatures
from scorer_service.v1 import scorer_pb2 as pb
from tests.bodies import decisions, rpc, rpc_choice, system_one
from tests.fits.samples import for_type, leaning
from tests.processes import invoke
from tests.servers import AUTH, KEY, altered, failure, reason_and_field, running


@pytest.fixture
def serve(model, scripted):
    with contextlib.ExitStack() as stack:

        def serve(*live, others=(), **changes):
            served = altered(model, engine=scripted.engine, fits=Fits(live, others), **changes)
            return stack.enter_context(running(served))

        yield serve


def asking(instructions="Which team?", **criteria):
    criteria = criteria or {"a": "Is a", "z": "Is z"}
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


def post(service, question, id_="team"):
    response = service.http.post("/v1/systemone", json=system_one(questions={id_: question}))
    answer, headers = response.json()["answers"][id_], response.headers
    assert answer.keys() == {"type", "choice", "probabilities", "confidence"}
    share = round(max(answer["probabilities"].values()), 6), answer["choice"]
    return *share, headers.get("X-Scorer-Fits"), headers.get("X-Scorer-Near-Misses")


@pytest.mark.parametrize("readout", ["plain", "balanced"])
def test_a_fit_is_found_in_any_order_spacing_case_and_final_punctuation(serve, scripted, readout):
    service = serve(leaning(inputs=(readout,)), readout="names")
    assert post(service, asking(), "other id") == (0.9, "z", "team@1", None)
    first = scripted.engine.prompts[:]
    loose = asking(" which  TEAM ", **{"z.": "is Z.", "a": "Is  a"})
    assert post(service, loose) == (0.9, "z.", "team@1", None)
    assert scripted.engine.prompts == first * 2


def test_a_near_miss_is_named_counted_and_logged_without_its_text(serve, caplog):
    service = serve(leaning(name="é\r\n, @", question_id="team"))
    assert post(service, asking("Which zebra?"))[2:] == (None, "%C3%A9%0D%0A%2C%20%40@1")
    assert post(service, asking("Which zebra?"), "other")[2:] == (None, None)
    assert post(service, asking(y="Is z", a="Is a"))[2:] == (None, None)
    assert service.metric("scorer_classifier_near_misses_total") == 1
    assert ("near miss" in caplog.text, "zebra" in caplog.text) == (True, False)


@pytest.mark.parametrize(
    "call",
    [
        lambda scorer, questions: [scorer.ask(text, questions) for text in "xy"],
        lambda scorer, questions: list(scorer.ask_many(["x", "y"], questions)),
        lambda scorer, questions: scorer.label(pd.DataFrame({"text": ["x", "y"]}), questions),
    ],
)
def test_python_warns_of_a_near_miss_once(serve, call):
    service = serve(leaning(question_id="team"))
    with (
        Scorer(target=service.target, api_key=KEY) as scorer,
        warnings.catch_warnings(record=True, action="default") as caught,
    ):
        call(scorer, {"team": asking()})
        assert not [warning for warning in caught if "team@1" in str(warning.message)]
        call(scorer, {"team": asking("Which zebra?")})
    assert sum("differ from those of 'team@1'" in str(warning.message) for warning in caught) == 1


def test_score_notes_a_near_miss_beside_its_json(serve, tmp_path):
    body = system_one(questions={"team": asking("Which zebra?")})
    (tmp_path / "request.json").write_text(json.dumps(body))
    remote = {"target": serve(leaning(question_id="team")).target, "api_key": KEY}
    result = invoke(tmp_path, "score", tmp_path / "request.json", **remote)
    assert "differ from those of 'team@1'" in result.stderr
    assert json.loads(result.stdout)["answers"].keys() == {"team"}


def test_batch_gives_the_probabilities_of_the_version_that_is_named(serve, tmp_path):
    service = serve(leaning(names=("y", "b"), version=2), others=[leaning(3, version=1)])

    def batch(content, out):
        (tmp_path / "in.csv").write_text(content)
        options = "--classifier", "team@1", "--probabilities", "--column", "text"
        files = tmp_path / "in.csv", "--out", tmp_path / out
        return invoke(tmp_path, "batch", *files, *options, target=service.target, api_key=KEY)

    batch("id,text\n1,\n2,Hi\n", "out.jsonl")
    blank, row = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert list(row.items())[-3:] == [
        ("team@1_p_z", 0.75),
        ("team@1_p_a", 0.25),
        ("scorer_error", None),
    ]
    assert list(blank) == list(row)
    assert "rename it" in batch("Team@1_P_z,text\n1,Hi\n", "taken.csv").stderr


def test_classifiers_by_name_and_version(serve):
    figures = Figures(50, 0.9, 0.3, 0.04, 0.9, threshold=0.6)
    service = serve(leaning(figures=figures, version=2), others=[leaning(3, figures=figures)])

    def classify(*names):
        return service.http.post("/v1/classify", json={"state": "x", "classifiers": names})

    live = classify("team").json()["answers"]["team"]
    assert live == {
        "type": "choice",
        "choice": "z",
        "probabilities": pytest.approx({"z": 0.9, "a": 0.1}),
        "confidence": pytest.approx(0.8),
        "version": 2,
        "needs_review": False,
        "out_of_scope": False,
    }
    old = classify("team@1").json()["answers"]["team"]
    assert (old["version"], old["needs_review"]) == (1, True)
    assert list(classify("team", "team@1").json()["answers"]) == ["team", "team@1"]
    for unknown in ("other", "team@3", "choice"):
        refused = classify("team", unknown)
        assert (refused.status_code, "classifiers[1]" in refused.text) == (404, True)
    error = failure(service.evaluate, rpc({"classifier": "other"}))
    assert reason_and_field(error) == ("UNKNOWN_CLASSIFIER", "questions[0].classifier")
    assert service.metric("scorer_classifier_answers_total", version="2", option="z") == 2
    assert service.metric("scorer_classifier_needs_review_total", classifier="team") == 2
    listed = service.http.get("/v1/classifiers").json()["classifiers"]
    assert listed == {"team": {"version": 2, "question": asking()}}


def head(name, inputs, size):
    correction = Correction(Method.HEAD, 1, np.zeros(2), np.ones((2, size)))
    fit = leaning(name=name, names=(name, "a"), inputs=inputs)
    return dataclasses.replace(fit, correction=correction)


def test_heads_on_the_state_alone_share_one_pass_that_admission_counts_once(model):
    fits = Fits(head(f"h{number}", ("state_taps",), 3 * 576) for number in range(8))
    evaluator = altered(model, fits=fits).evaluator
    one, eight = (
        evaluator.plan(Request("word " * 99, names)) for names in (("h0",), (*fits.live,))
    )
    assert (len(eight.passes), eight.distinct_tokens) == (1, one.distinct_tokens)


def test_where_only_the_encoder_runs_its_tokens_count_and_label_mass_is_1(blending, scripted):
    fit = dataclasses.replace(head("z", ("encoder",), 384), basis=blending.basis)
    options = [{"name": name, "description": f"Is {name}"} for name in "za"]
    asked = {"id": "q", "type": "choice", "question": "Which team?", "options": options}
    with running(altered(blending, engine=scripted.engine, fits=Fits([fit]))) as service:
        body = decisions(asked, return_prompt_token_ids=True)
        response = service.http.post("/v1/decisions", json=body).json()
    assert response["usage"]["prompt_tokens"] == len(
        ["[CLS]", "the", "bus", "is", "late", ".", "[SEP]"]
    )
    assert (response["answers"]["q"]["label_mass"], scripted.engine.prompts) == (1, [])


@pytest.mark.parametrize(
    ("by_question", "set_for_type", "by_kind", "applied"),
    [(True, True, True, 2), (False, True, True, 6), (False, False, True, 3), (False,) * 3 + (1.5,)],
)
def test_the_most_specific_temperature_wins(
    serve, scripted, by_question, set_for_type, by_kind, applied
):
    fits = [leaning(1, names="az")] * by_question + [for_type()] * by_kind
    service = serve(*fits, temperatures=Temperatures(1.5, {Kind.CHOICE: 6} if set_for_type else {}))
    scripted.engine.scores = lambda prompt: [-1, -13]
    share = post(service, asking())[0]
    assert math.log(share / (1 - share)) == pytest.approx(12 / applied, abs=0.01)


def test_a_named_readout_sets_fits_aside_and_a_fit_for_a_type_keeps_auto_balanced(serve):
    service = serve(for_type(), readout="auto")
    scale = {"score": {"levels": [{"text": "low"}, {"text": "high"}]}}
    assert service.evaluate(rpc(scale)).answers[0].readout == pb.READOUT_BALANCED
    assert (
        not service.evaluate(rpc(rpc_choice("a", "b"), readout="READOUT_PLAIN"))
        .answers[0]
        .fit_method
    )


def test_the_fingerprint_follows_all_that_decides_an_answer(model, real):
    others = [
        dataclasses.replace(model, engine_digest="retrained"),
        altered(model, readout="balanced"),
        altered(model, temperatures=Temperatures(2)),
        altered(model, temperatures=Temperatures(1, {Kind.SCORE: 2})),
        altered(model, fits=Fits([leaning()])),
        altered(model, fits=Fits([leaning(8)])),
        altered(model, fits=Fits([for_type()])),
    ]
    assert len({served.fingerprint for served in (model, *others)}) == 8
    assert dataclasses.replace(model, id="renamed").fingerprint == model.fingerprint
    [listed] = real.stub.Models(pb.ModelsRequest(), metadata=AUTH).models
    assert listed.fingerprint == model.fingerprint


def test_option_names_in_another_case_are_a_near_miss():
    fits, asked = Fits([fit := leaning()]), leaning(names=("Z", "A")).question
    assert (fits.matching(asked), fits.nearly_matching(asked, "team")) == (None, fit)
