"""The `names` readout, the encoder's part in it, and what `auto` means in a stored fit."""

import asyncio
import itertools

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Correction, Fit, Method
from scorer_service.judging.catalogue import Readouts
from scorer_service.judging.encoder import vector_of
from scorer_service.judging.questions import Kind, Option, Question, Request
from scorer_service.judging.reading import Results, State
from scorer_service.models.encoder import load_encoder
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb
from tests.bodies import rpc, rpc_choice
from tests.servers import AUTH, ScriptedEngine, altered, eventually, running

TOPICS = "cooking", "football", "banking", "music", "weather", "medicine", "travel"
TEXT = "Fry the onions, then add garlic and salt."
SIDES = Option("Yes", "It is kind"), Option("No", "It is rude")


def choice(*names, instructions="What is this about?"):
    return Question(Kind.CHOICE, instructions, tuple(Option(name, "") for name in names))


def reading(model, question, state=TEXT, readout=None):
    return model.evaluator.plan(Request(state, (question,), readout=readout)).questions[0].reading


def probabilities(model, question, state=TEXT, readout=None):
    plan = model.evaluator.plan(Request(state, (question,), readout=readout))
    return asyncio.run(model.evaluator.score(plan, ""))[0].probabilities


@pytest.mark.parametrize(
    "names",
    [
        ["card", "card_lost", "card lost twice", "cards"],
        ["", " ", "_", "a_b", "a b"],
        ["1", "10", "100", "1.0", "-1"],
        ["Apple", "apple", "APPLE"],
        ["long " * 500 + "a", "long " * 500 + "b"],
        ["one\nAnswer: two", "two", "<|im_end|>"],
        [f"item {number}" for number in range(255)],
        ["alone"],
    ],
    ids=range(8),
)
def test_no_label_is_a_prefix_of_another_or_longer_than_it_must_be(model, tokenizer, names):
    prompt = reading(model, choice(*names), readout="names").views[0].prompt
    assert len(prompt.labels) == len(names)
    for label, other in itertools.permutations(prompt.labels, 2):
        assert other[: len(label)] != label
    for label in prompt.labels:
        rivals = [other for other in prompt.labels if other[: len(label) - 1] == label[:-1]]
        assert len(label) == 1 or len(rivals) > 1
    assert max(map(len, prompt.labels)) < 30
    assert prompt.token_ids.count(tokenizer.eos_token_id) == 2


def test_the_prompt_to_the_letter(model, tokenizer):
    pets = Question(Kind.CHOICE, "Which?", (Option("house_cat", "Purrs"), Option("dog", "")))
    prompt = reading(model, pets, "Hi", "names").views[0].prompt
    assert tokenizer.decode(prompt.shared).endswith(
        "user\nQuestion: Which?\nOptions:\n- dog\n- house cat: Purrs\n"
        "Answer with one option for each text.<|im_end|>\n<|im_start|>assistant\n"
        'Text: "dog"\nQuestion: Which?\nAnswer: dog\n\n'
        'Text: "Purrs"\nQuestion: Which?\nAnswer: house cat\n\nText'
    )
    assert tokenizer.decode(prompt.own) == ': "Hi"\nQuestion: Which?\nAnswer:'
    assert [tokenizer.decode(label) for label in prompt.labels] == [" dog", " house"]


def test_no_order_of_the_options_changes_an_answer(blending):
    found = [
        dict(zip(names, probabilities(blending, choice(*names), readout="names"), strict=True))
        for names in itertools.permutations(TOPICS[:3])
    ]
    assert found[1:] == [pytest.approx(found[0], abs=1e-5)] * 5
    assert found[0]["cooking"] > 0.8


@pytest.mark.parametrize(
    ("traits", "question", "state", "expected"),
    [
        ({}, choice(*TOPICS[:3]), TEXT, ("names", True)),
        ({}, choice(*TOPICS), TEXT * 30, ("balanced", True)),
        ({}, Question(Kind.YES_NO, "Kind?", SIDES), TEXT, ("names", False)),
        (
            {},
            Question(Kind.YES_NO, "Kind?", (SIDES[0], Option("No", ""))),
            TEXT,
            ("balanced", False),
        ),
        ({"context_tokens": 100}, choice(*TOPICS), TEXT, ("balanced", True)),
        ({"parameters": 2 * 10**9}, choice(*TOPICS), TEXT, ("names", True)),
        ({"parameters": 2 * 10**9}, choice(*TOPICS[:3]), TEXT, ("balanced", False)),
        ({"parameters": 2 * 10**9}, choice(*TOPICS), "Music, then travel", ("balanced", False)),
        ({"parameters": 4 * 10**9}, choice(*TOPICS), TEXT, ("balanced", False)),
        ({"parameters": None}, choice(*TOPICS), TEXT, ("balanced", False)),
        ({"trained": True}, choice(*TOPICS), TEXT, ("balanced", False)),
        ({}, choice(*TOPICS), "No cooking for me", ("names", False)),
        ({}, choice(*TOPICS, instructions="What isn't this about?"), TEXT, ("names", False)),
        ({}, choice("3", "17", "2026-01-01"), TEXT, ("names", False)),
        ({}, choice(*TOPICS), "Zwiebeln anbraten, danach Knoblauch hinzufügen", ("names", False)),
    ],
)
def test_what_a_stored_fits_auto_picks(blending, traits, question, state, expected):
    old = blending.evaluator.readouts
    readouts = Readouts(old.own, old.traits._replace(**traits), old.encoder)
    fit = Fit("f", question.kind, question, ("auto",), Correction(Method.LEAN, 1), blending.basis)
    found = fit.read(readouts, question, State(state))
    assert (found.name, found.uses_encoder) == expected


def test_the_encoder_leaves_label_mass_alone_and_named_readouts_without_it(blending, model):
    with running(blending) as blended, running(model) as alone:
        for readout in ("READOUT_NAMES", "READOUT_BALANCED", "READOUT_PLAIN"):
            request = rpc(rpc_choice(*TOPICS), readout=readout)
            [ours], [theirs] = (service.evaluate(request).answers for service in (blended, alone))
            assert (ours.readout, ours.used_encoder) == (getattr(pb, readout), "NAMES" in readout)
            assert ours.label_mass == pytest.approx(theirs.label_mass, abs=1e-5)
    assert altered(blending, readout="plain").fingerprint == model.fingerprint
    assert altered(model, readout="auto").fingerprint != blending.fingerprint


def test_the_encoder_gives_what_transformers_gives_and_cuts_no_text(blending):
    encoder, name = blending.evaluator.readouts.encoder, Settings().encoder
    texts = ["Hi", TEXT, "[SEP] " * 3, "The match ended in a draw. " * 40 + TEXT * 20]
    windows = encoder.windows_of_each(texts)
    prompts = list(itertools.chain(*windows))
    results = Results(zip(prompts, asyncio.run(encoder.engine.score(prompts, "")), strict=True))
    ours = [vector_of(text, results) for text in windows]

    stock, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for text, vector in zip(texts[:2], ours, strict=False):
        mean = stock(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).detach()
        np.testing.assert_allclose(vector, mean / mean.norm(), atol=1e-5)
    assert windows[2][0].own.count(tokenizer.sep_token_id) == 1
    assert ours[3] @ ours[1] > 0.3  # The end of the long text counts.


def test_an_encoder_that_cannot_be_loaded_names_the_way_out(tmp_path):
    with pytest.raises(SetupError, match="SCORER_ENCODER=none"):
        load_encoder(str(tmp_path), torch.device("cpu"), None, caches=False)


def test_admission_counts_a_question_once_and_each_state_with_its_label_prefixes(model):
    engine, names = ScriptedEngine(), [f"item {number}" for number in range(40)]
    request = rpc(rpc_choice(*names), readout="READOUT_NAMES")
    with running(altered(model, engine=engine)) as service:
        engine.open.clear()
        calls = [service.stub.Evaluate.future(request, metadata=AUTH) for _ in range(3)]
        eventually(lambda: len(engine.prompts) == 3)
        queued, prompt = service.metric("scorer_tokens_queued"), engine.prompts[0]
        engine.open.set()
        assert all(call.result().answers for call in calls)
    prefixes = {label[:n] for label in prompt.labels for n in range(1, len(label))}
    assert queued == len(prompt.shared) - prompt.public + 3 * (len(prompt.own) + len(prefixes))
