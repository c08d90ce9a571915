"""An encoder's prompt and case, as sentence-transformers applies them, and its faster passes."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, BertConfig, BertModel, BertTokenizer

from scorer_service.engine.encoder_passes import packed_pass, padded_pass
from scorer_service.errors import SetupError
from scorer_service.fits.fit import Correction, Method, Scope
from scorer_service.judging.catalogue import Readouts
from scorer_service.judging.encoder import vector_of
from scorer_service.judging.reading import Results, State
from scorer_service.models import encoder_speed_up
from scorer_service.models.encoder import load_encoder
from scorer_service.models.encoder_speed_up import speed_up_encoder
from scorer_service.settings import Settings
from tests.fits.samples import leaning

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "query", ":", "the", "bus", "Bus", "late"]
IDS = {word: number for number, word in enumerate(WORDS)}


def tiny_bert():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return BertModel(BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **shape)).eval()


def encoder_in(folder, prompt=None, include_prompt=True, lower=False, mode="mean", default="q"):
    tiny_bert().save_pretrained(folder)
    BertTokenizer(vocab=IDS, do_lower_case=False).save_pretrained(folder)
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in {
        "1_Pooling/config": {"pooling_mode": mode, "include_prompt": include_prompt},
        "sentence_bert_config": {"max_seq_length": 8, "do_lower_case": lower},
        "config_sentence_transformers": {"prompts": {"q": prompt}, "default_prompt_name": default},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return load_encoder(str(folder), torch.device("cpu"), None, caches=True)


def results_of(encoder, prompts):
    return Results(zip(prompts, asyncio.run(encoder.engine.score(prompts, "")), strict=True))


def expected(words, pooled=slice(None)):
    ids = torch.tensor([[IDS[word] for word in f"[CLS] {words} [SEP]".split()]])
    vector = tiny_bert()(ids)[0][0, pooled].mean(0).detach()
    return pytest.approx((vector / vector.norm()).numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "words", "pooled"),
    [
        ({"prompt": "query: ", "default": None, "include_prompt": False}, "the Bus", slice(None)),
        ({"prompt": "query: "}, "query : the Bus", slice(None)),
        ({"prompt": "[MASK] "}, "[MASK] the Bus", slice(None)),
        ({"prompt": "query: ", "include_prompt": False}, "query : the Bus", slice(3, None)),
        ({"prompt": "bus ", "include_prompt": False, "mode": "cls"}, "bus the Bus", slice(2, 3)),
        ({"prompt": "Query: ", "lower": True}, "query : the bus", slice(None)),
    ],
)
def test_the_prompt_and_lower_case_are_applied(tmp_path, options, words, pooled):
    encoder = encoder_in(tmp_path, **options)
    windows = encoder.windows("the Bus")
    assert vector_of(windows, results_of(encoder, windows)) == expected(words, pooled)


def test_each_window_of_a_long_text_has_the_prompt(tmp_path):
    windows = encoder_in(tmp_path, "query: ").windows("the bus late " * 2)
    shown = [" ".join(WORDS[token] for token in window.own) for window in windows]
    assert shown == ["[CLS] query : the bus late [SEP]"] * 2


@pytest.mark.parametrize(
    ("options", "words"),
    [({"default": "other"}, "not among its prompts"), ({"prompt": "bus " * 6}, "no room")],
)
def test_a_prompt_that_cannot_be_used_is_refused(tmp_path, options, words):
    with pytest.raises(SetupError, match=words):
        encoder_in(tmp_path, **options)


def test_a_fit_keeps_the_vectors_that_it_was_made_with(tmp_path, model):
    earlier = encoder_in(tmp_path / "bare").digest
    encoder = encoder_in(tmp_path / "prompted", "query: ", lower=True)
    readouts = Readouts(model.evaluator.readouts.own, model.evaluator.readouts.traits, encoder)
    served = replace(model.basis, encoder_digest=encoder.digest)

    def made_with(digest):
        basis = replace(served, encoder_digest=digest)
        fit = leaning(inputs=("encoder",), basis=basis, scope=Scope(np.eye(16), 0))
        return replace(fit, correction=Correction(Method.HEAD, 1))

    for digest, words in (earlier, "the Bus"), (encoder.digest, "query : the bus"):
        fit, state = made_with(digest), State("the Bus")
        assert fit.why_unsuitable(served, readouts) is None
        for read in fit.read, fit.read_scope:
            reading = read(readouts, fit.question, state)
            assert reading.values(results_of(encoder, reading.counted_prompts)) == expected(words)
    other = made_with(encoder_in(tmp_path / "other", "bus: ").digest)
    assert "another encoder" in other.why_unsuitable(served, readouts)


def test_the_default_encoder_has_the_digest_that_stored_fits_name(blending):
    assert blending.evaluator.readouts.encoder.digest == "01468bc6284ee168 mean 128"


def test_the_same_tokens_pooled_in_two_ways_give_two_vectors(tmp_path):
    encoder = encoder_in(tmp_path, "query: ", include_prompt=False)
    prepared, bare = encoder.windows("late"), encoder.unprepared.windows("query: late")
    for _ in "computed", "cached":
        results = results_of(encoder, prepared + bare)
        assert vector_of(prepared, results) == expected("query : late", slice(3, None))
        assert vector_of(bare, results) == expected("query : late")


def random_rows(*lengths):
    return [tuple(torch.randint(5, len(WORDS), [length]).tolist()) for length in lengths]


@pytest.mark.parametrize(
    ("kind", "expected_pass"),
    [("bert", packed_pass), ("xlm-roberta", packed_pass), ("mpnet", padded_pass)],
)
def test_rows_that_run_together_get_the_states_that_they_get_alone(kind, expected_pass):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = AutoConfig.for_model(kind, vocab_size=len(WORDS), num_hidden_layers=2, **shape)
    config.initializer_range = 0.3  # So that attention is far from even.
    model, rows = AutoModel.from_config(config).eval(), random_rows(40, 7, 7, 7, 3, 2, 2)
    with torch.no_grad():
        alone = torch.cat([model(torch.tensor([row]))[0][0] for row in rows])
        model, run = speed_up_encoder(model, random_rows(4, 64, 9), False, may_round=False)
        assert run is expected_pass
        torch.testing.assert_close(run(model, rows), alone, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("has_hardware", "offset", "dtype"),
    [(True, 0, torch.bfloat16), (False, 0, torch.float32), (True, 100, torch.float32)],
)
def test_bfloat16_needs_the_hardware_and_must_keep_the_vectors(
    monkeypatch, has_hardware, offset, dtype
):
    monkeypatch.setattr(encoder_speed_up, "has_bfloat16", lambda _: has_hardware)
    model = tiny_bert().requires_grad_(False)
    model.embeddings.word_embeddings.weight += offset  # The norm removes it, but 16 bits cannot.
    assert speed_up_encoder(model, random_rows(4, 9), False, may_round=True)[0].dtype == dtype


def test_the_default_encoder_keeps_its_digest_and_vectors_in_any_precision(blending):
    exact = blending.evaluator.readouts.encoder
    fast = load_encoder(Settings().encoder, torch.device("cpu"), None, False, "auto")
    assert fast.digest == exact.digest
    texts = ["", "?", "My card has not come", "Où est la gare ?", "1234 " * 30, "so late, " * 90]
    windows = exact.windows_of_each(texts)
    found = [results_of(e, [window for own in windows for window in own]) for e in (exact, fast)]
    assert min(vector_of(own, found[0]) @ vector_of(own, found[1]) for own in windows) > 0.999
