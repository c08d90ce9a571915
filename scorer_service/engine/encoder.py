"""Runs a sentence encoder. Its attention is not causal, so each prompt runs whole."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from scorer_service.engine.contract import Prompt, Tap, TokenIds, TunedWeights, Vector
from scorer_service.engine.device import forward_pass
from scorer_service.engine.encoder_passes import EncoderPass
from scorer_service.engine.job import Job, Lookup
from scorer_service.engine.outputs import to_host

Key = tuple[str, TokenIds, Tap, str]  # A namespace, a prompt, and the digest of any tuned weights.


class EncoderRunner:
    layers = 1  # Each prompt has one tap, on the last layer.

    def __init__(
        self,
        model_for: Callable[[TunedWeights | None], Any],
        run_pass: EncoderPass,
        cached_vectors: int,
    ) -> None:
        self._model_for, self._run_pass, self._cached_vectors = model_for, run_pass, cached_vectors
        self._cache = OrderedDict[Key, Vector]()
        self._waiting: dict[Job, list[tuple[Prompt, Lookup]]] = {}

    def admit(self, job: Job) -> None:
        self._waiting[job] = []
        for prompt, lookups in zip(job.prompts, job.lookups, strict=True):
            if (key := _key(job, prompt)) in self._cache:
                self._cache.move_to_end(key)
                lookups[()].pooled[prompt.taps[0]] = self._cache[key]
            else:
                self._waiting[job].append((prompt, lookups[()]))

    def remaining_tokens(self, job: Job) -> int:
        return sum(len(prompt.own) for prompt, lookup in self._waiting[job] if not lookup.pooled)

    def run(self, shares: Mapping[Job, int]) -> None:
        taken = defaultdict[TunedWeights | None, dict[Key, list[Lookup]]](dict)
        for job, share in shares.items():
            for prompt, lookup in self._waiting[job]:
                if share > 0 and not lookup.pooled:
                    taken[prompt.tuned].setdefault(_key(job, prompt), []).append(lookup)
                    share -= len(prompt.own)
        for tuned, lookups in taken.items():
            self._run_with(self._model_for(tuned), lookups)
        while len(self._cache) > self._cached_vectors:
            self._cache.popitem(last=False)

    def release(self, job: Job) -> None:
        del self._waiting[job]

    def drop_cache(self) -> None:
        self._cache.clear()

    @forward_pass()
    def _run_with(self, model: Any, lookups: Mapping[Key, list[Lookup]]) -> None:
        keys, start = sorted(lookups, key=lambda key: len(key[1]), reverse=True), 0
        hidden = to_host(self._run_pass(model, [key[1] for key in keys]).float()).numpy()
        for key in keys:
            _, ids, tap, _ = key
            self._cache[key] = hidden[start + tap.start : start + tap.stop].mean(0)
            start += len(ids)
            for lookup in lookups[key]:
                lookup.pooled[tap] = self._cache[key]


def _key(job: Job, prompt: Prompt) -> Key:
    return job.namespace, prompt.own, prompt.taps[0], prompt.tuned.digest if prompt.tuned else ""
