"""Storing fits, and what they do to served answers."""

import dataclasses
import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from scorer_service.errors import SetupError
from scorer_service.fits.files import add_fits, load_fits
from scorer_service.fits.fit import Basis, Correction, Fit, Fits, Method
from scorer_service.judging.ordering import canonical
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.service.evaluator import Temperatures
from scorer_service.v1 import scorer_pb2 as pb
from tests.bodies import rpc, rpc_choice
from tests.servers import AUTH, altered, running

BASIS = Basis("model", "weights", None, "template", 1, "plain")


def one_fit(correction, *names, readout="plain"):
    question = Question(Kind.CHOICE, "", tuple(Option(name, "") for name in names))
    return Fits({canonical(question): Fit("q", correction, frozenset({"hash"}), question, readout)})


BIASED = one_fit(Correction(Method.TEMPERATURE_AND_BIAS, 2, np.log([81.0, 1.0])), "z", "a")
HEAD = one_fit(Correction(Method.HEAD, 1, np.zeros(2), np.arange(6.0).reshape(3, 2).T), "x", "y")
FOR_TYPE = {
    Kind.CHOICE: Fit("choice", Correction(Method.TYPE_TEMPERATURE, 3), frozenset(), readout="plain")
}


def test_fits_accumulate_in_a_folder(tmp_path):
    for fits in (BIASED, HEAD, Fits(by_kind=FOR_TYPE)):
        add_fits(tmp_path, BASIS, fits)
    biased, head, for_type = load_fits(tmp_path, BASIS)
    assert (biased.question, biased.row_hashes) == (next(iter(BIASED)).question, {"hash"})
    np.testing.assert_array_equal(head.correction.weights, next(iter(HEAD)).correction.weights)
    assert for_type.correction.temperature == 3
    assert len(list(tmp_path.glob("*.safetensors"))) == 1


def test_a_failed_write_leaves_the_old_fits(tmp_path, monkeypatch):
    add_fits(tmp_path, BASIS, BIASED)
    monkeypatch.setattr(Path, "write_text", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        add_fits(tmp_path, BASIS, HEAD)
    assert len(list(load_fits(tmp_path, BASIS))) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weights": "retrained"}, "other weights"),
        ({"weights": None, "model": "remote"}, "other weights"),
        ({"adapter": "lora"}, "no adapter"),
        ({"chat_template": "edited"}, "another chat template"),
        ({"prompt_format": 2}, "prompt format 1"),
        ({"readout": "balanced"}, "plain readout"),
    ],
)
def test_a_mismatch_is_refused_with_the_reason(tmp_path, change, words):
    add_fits(tmp_path, BASIS, BIASED)
    other = dataclasses.replace(BASIS, **change)
    with pytest.raises(SetupError, match=words):
        load_fits(tmp_path, other)
    with pytest.raises(SetupError, match=words):
        add_fits(tmp_path, other, HEAD)


def test_damage_and_unknown_formats_are_refused(tmp_path):
    add_fits(tmp_path, BASIS, BIASED)
    next(tmp_path.glob("*.safetensors")).write_bytes(b"cut")
    with pytest.raises(SetupError, match="damaged"):
        load_fits(tmp_path, BASIS)
    (tmp_path / "fits.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(SetupError, match="format 3"):
        load_fits(tmp_path, BASIS)


@pytest.mark.parametrize("readout", ["plain", "balanced"])
def test_a_bias_follows_its_option_in_any_order_and_spares_other_questions(
    model, scripted, readout
):
    biased = one_fit(next(iter(BIASED)).correction, "z", "a", readout=readout)
    questions = rpc_choice("z", "a"), rpc_choice("a", "z"), rpc_choice("z", "b")
    with running(altered(model, engine=scripted.engine, fits=biased, readout=readout)) as service:
        answers = service.evaluate(rpc(*questions)).answers
        [unfitted] = service.evaluate(rpc(questions[0], readout="READOUT_PLAIN")).answers
    firsts = [answer.choice.probabilities[0].probability for answer in (*answers, unfitted)]
    assert firsts == pytest.approx([0.9, 0.1, 0.5, 0.5])
    assert [a.fit_method for a in answers] == [pb.FIT_METHOD_TEMPERATURE_AND_BIAS] * 2 + [0]
    assert scripted.engine.prompts[0] in scripted.engine.prompts[1:3]


@pytest.mark.parametrize(
    ("by_question", "set_for_type", "by_kind", "applied"),
    [(True, True, True, 2), (False, True, True, 6), (False, False, True, 3), (False,) * 3 + (1.5,)],
)
def test_the_most_specific_temperature_wins(
    model, scripted, by_question, set_for_type, by_kind, applied
):
    own = one_fit(Correction(Method.TEMPERATURE, 2), "a", "b").by_question
    changed = altered(
        model,
        engine=scripted.engine,
        fits=Fits(own if by_question else {}, FOR_TYPE if by_kind else {}),
        temperatures=Temperatures(1.5, {Kind.CHOICE: 6} if set_for_type else {}),
    )
    scripted.engine.scores = lambda prompt: [-1, -13]
    with running(changed) as service:
        first, second = (
            service.evaluate(rpc(rpc_choice("a", "b"), temperature=2))
            .answers[0]
            .choice.probabilities
        )
    assert math.log(first.probability / second.probability) == pytest.approx(12 / applied / 2)


def test_a_format_1_fit_keeps_its_prompt_and_its_answers(tmp_path, model, scripted, tokenizer):
    basis = dataclasses.replace(BASIS, readout="balanced")
    names, instructions = ["5 days", "10 days", "2 days"], "When?\nOptions: see below"
    tensors = safetensors.numpy.save({"0.bias": np.log([5.0, 10.0, 2.0])})
    file = f"tensors-{hashlib.sha256(tensors).hexdigest()[:16]}.safetensors"
    options = [{"name": name, "description": ""} for name in names]
    entry = {
        "name": "q",
        "kind": "choice",
        "question": {"kind": "choice", "instructions": instructions, "options": options},
        "method": "temperature_and_bias",
        "temperature": 1.0,
        "row_hashes": [],
    }
    index = {"format_version": 1, "basis": dataclasses.asdict(basis), "tensors": file}
    (tmp_path / file).write_bytes(tensors)
    (tmp_path / "fits.json").write_text(json.dumps(index | {"fits": [entry]}))

    for _ in ("as released", "after another fit was added"):
        fits = load_fits(tmp_path, basis)
        served = altered(model, engine=scripted.engine, fits=fits, readout="balanced")
        with running(served) as service:
            question = rpc_choice(*names) | {"instructions": {"text": instructions}}
            [answer] = service.evaluate(rpc(question)).answers
        probabilities = [option.probability for option in answer.choice.probabilities]
        assert probabilities == pytest.approx([5 / 17, 10 / 17, 2 / 17])
        shown = tokenizer.decode(scripted.engine.prompts[-2].own)
        assert f"{instructions}\nOptions:\nA. 10 days\nB. 2 days\nC. 5 days\n" in shown
        add_fits(tmp_path, basis, HEAD)


def test_the_fingerprint_follows_all_that_decides_an_answer(model, real):
    refitted = one_fit(Correction(Method.TEMPERATURE_AND_BIAS, 2, np.log([80.0, 1.0])), "z", "a")
    others = [
        dataclasses.replace(model, engine_digest="retrained"),
        altered(model, readout="balanced"),
        altered(model, temperatures=Temperatures(2)),
        altered(model, temperatures=Temperatures(1, {Kind.SCORE: 2})),
        altered(model, fits=BIASED),
        altered(model, fits=refitted),
        altered(model, fits=Fits(by_kind=FOR_TYPE)),
    ]
    assert len({served.fingerprint for served in (model, *others)}) == 8
    assert dataclasses.replace(model, id="renamed").fingerprint == model.fingerprint
    [listed] = real.stub.Models(pb.ModelsRequest(), metadata=AUTH).models
    assert listed.fingerprint == model.fingerprint
