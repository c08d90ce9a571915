"""Peak tensor memory, counted by torch's profiler. Weights are left out, which is stricter."""

import gc
import itertools
import random

import pytest
from torch.profiler import ProfilerActivity, profile

from scorer_service.engine.contract import Prompt
from tests.tiny_models import VOCABULARY, run_job, tiny_model, tree_runner


def peak_bytes(family, state_tokens, questions):
    rng = random.Random(0)
    state = tuple(rng.choices(range(VOCABULARY), k=state_tokens))
    prompts = [
        Prompt(state, tuple(rng.choices(range(VOCABULARY), k=30)), ((1,), (2,)))
        for _ in range(questions)
    ]
    runner = tree_runner(tiny_model(family))
    gc.collect()  # An earlier run's tree, if freed during the recording, would lower this peak.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run_job(runner, prompts)
    events = [e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
def test_64_questions_peak_like_4(family):
    assert peak_bytes(family, 8000, 64) <= 1.2 * peak_bytes(family, 8000, 4)


def test_memory_grows_linearly_with_the_state():
    assert peak_bytes("qwen3.5", 32_000, 1) <= 4.2 * peak_bytes("qwen3.5", 8000, 1)
