"""In fp32 the tree engine gives what plain transformers gives, whatever shares the tree."""

import functools
import random

import numpy as np
import pytest
import torch

from scorer_service.engine.contract import Prompt
from scorer_service.engine.job import Job
from scorer_service.engine.tree import attention
from tests.tiny_models import (
    TREE_FAMILIES,
    VOCABULARY,
    reference_runner,
    run_job,
    tiny_model,
    tree_runner,
)

TOLERANCE = 1e-4
LETTERS = ((1,), (2,), (3,))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

model_of = functools.cache(tiny_model)


def tokens(rng, count, alphabet=VOCABULARY):
    return tuple(rng.randrange(alphabet) for _ in range(count))


def random_prompts(rng, stems):
    """Few distinct tokens and shared stems, so prompts overlap, nest and repeat."""
    stem = rng.choice(stems)
    state = stem[: rng.choice([len(stem), rng.randrange(len(stem))])]
    prompts = []
    for _ in range(rng.randint(1, 4)):
        token_ids = state + tokens(rng, rng.choice([0, 1, 2, 5, 20]), alphabet=3) or (7,)
        length = rng.choice([1, 1, 2, 3])
        labels = tuple({tokens(rng, length, alphabet=3) for _ in range(4)})
        reusable = rng.choice([0, len(state), len(state), len(token_ids)])
        prompts.append(
            Prompt(
                token_ids[:reusable], token_ids[reusable:], labels, want_hidden=rng.random() < 0.3
            )
        )
    return prompts


def assert_close(readings, expected):
    for reading, wanted in zip(readings, expected, strict=True):
        assert reading.log_probs == pytest.approx(wanted.log_probs, abs=TOLERANCE)
        assert (reading.hidden is None) == (wanted.hidden is None)
        if wanted.hidden is not None:
            np.testing.assert_allclose(reading.hidden, wanted.hidden, atol=TOLERANCE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", TREE_FAMILIES)
def test_random_trees_with_arrivals_cancellations_and_eviction(family, seed, device):
    rng = random.Random(seed)
    cache_bytes = [0, 40_000, 150_000, 2**24][seed]
    tree = tree_runner(model_of(family), cache_bytes, torch.device(device))
    reference = reference_runner(model_of(family))
    stems = [tokens(rng, length) for length in (3, 40, 150)]
    arrivals = [Job(random_prompts(rng, stems), rng.choice("aab")) for _ in range(14)]
    active, checked = [], 0

    while arrivals or active:
        if arrivals and (not active or rng.random() < 0.5):
            active.append(arrivals.pop())
            tree.admit(active[-1])
        running = rng.sample(active, rng.randint(1, len(active)))
        tree.run({job: rng.choice([1, 7, 30, 200]) for job in running})
        for job in list(active):
            finished = not tree.remaining_tokens(job)
            if finished:
                assert_close(job.readings(), run_job(reference, job.prompts))
                checked += 1
            if finished or rng.random() < 0.03:
                tree.release(job)
                active.remove(job)
        assert tree.tree.cached_bytes <= cache_bytes

    assert checked >= 7
    tree.drop_cache()
    assert not tree.tree._root.children


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("state_tokens", [63, 64, 65, 255, 257, 700])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "qwen3.5"])
def test_cached_states_around_each_block_size(family, state_tokens, device):
    rng = random.Random(state_tokens)
    tree = tree_runner(model_of(family), device=torch.device(device))
    reference = reference_runner(model_of(family))
    state = tokens(rng, state_tokens)
    for question_tokens in (1, 5, 300):
        prompts = [Prompt(state, tokens(rng, question_tokens), LETTERS)]
        assert_close(run_job(tree, prompts), run_job(reference, prompts))


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_identical_prompts_agree_across_chunks_and_requests(family):
    tree = tree_runner(model_of(family))
    prompt = Prompt(tokens(random.Random(0), 20), tokens(random.Random(1), 10), LETTERS)
    readings = [reading for _ in range(2) for reading in run_job(tree, [prompt] * 5, 2)]
    assert_close(readings, run_job(reference_runner(model_of(family)), [prompt]) * 10)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_bfloat16_stays_near_float32(family, device):
    rng = random.Random(1)
    state = tokens(rng, 100)
    prompts = [Prompt(state, tokens(rng, 10), LETTERS) for _ in range(8)]
    rounded = tiny_model(family)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16()
    low = run_job(tree_runner(rounded, device=torch.device(device)), prompts, 64)
    full = run_job(reference_runner(rounded.float()), prompts)
    low, full = (torch.tensor([r.log_probs for r in side]).softmax(1) for side in (low, full))
    assert 0 < (low - full).abs().max() < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_short_questions_on_a_long_cached_state_on_cuda(family):
    rng = random.Random(2)
    tree = tree_runner(model_of(family), 2**28, torch.device("cuda"))
    state = tokens(rng, 4000)
    for question_tokens in (220, 240) * 3:
        prompts = [Prompt(state, tokens(rng, question_tokens), LETTERS)]
        assert_close(run_job(tree, prompts), run_job(reference_runner(model_of(family)), prompts))


def test_torchs_attention_gets_no_keys_with_a_stride_of_zero(monkeypatch):
    """With a mask, CUDA's memory-efficient kernel then gives some rows the first row's mask."""
    strides, attend = [], attention.scaled_dot_product_attention

    def watched(query, key, value, *rest, **options):
        strides.extend(key.stride() + value.stride())
        return attend(query, key, value, *rest, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", watched)
    monkeypatch.setattr(attention, "kernels_for", lambda *_: None)
    run_job(tree_runner(model_of("llama")), [Prompt((), tuple(range(33)), LETTERS)])
    assert min(strides) > 0
