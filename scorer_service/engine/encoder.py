"""Runs a sentence encoder. Its attention is not causal, so each prompt runs whole."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from scorer_service.engine.contract import Tap, TokenIds, Vector
from scorer_service.engine.device import forward_pass
from scorer_service.engine.encoder_passes import EncoderPass
from scorer_service.engine.job import Job, Lookup
from scorer_service.engine.outputs import to_host


class EncoderRunner:
    layers = 1  # Each prompt has one tap, on the last layer.

    def __init__(self, model: Any, run_pass: EncoderPass, cached_vectors: int) -> None:
        self._model, self._run_pass, self._cached_vectors = model, run_pass, cached_vectors
        self._cache = OrderedDict[tuple[str, TokenIds, Tap], Vector]()
        self._waiting: dict[Job, list[tuple[TokenIds, Lookup]]] = {}

    def admit(self, job: Job) -> None:
        self._waiting[job] = []
        for prompt, lookups in zip(job.prompts, job.lookups, strict=True):
            if (key := (job.namespace, prompt.own, prompt.taps[0])) in self._cache:
                self._cache.move_to_end(key)
                lookups[()].pooled[prompt.taps[0]] = self._cache[key]
            else:
                self._waiting[job].append((prompt.own, lookups[()]))

    def remaining_tokens(self, job: Job) -> int:
        return sum(len(ids) for ids, lookup in self._waiting[job] if not lookup.pooled)

    def run(self, shares: Mapping[Job, int]) -> None:
        taken: dict[tuple[str, TokenIds, Tap], list[Lookup]] = {}
        for job, share in shares.items():
            for ids, lookup in self._waiting[job]:
                if share > 0 and not lookup.pooled:
                    taken.setdefault((job.namespace, ids, lookup.taps[0]), []).append(lookup)
                    share -= len(ids)
        keys = sorted(taken, key=lambda key: len(key[1]), reverse=True)
        hidden, start = self._encode([ids for _, ids, _ in keys]), 0
        for key in keys:
            _, ids, tap = key
            self._cache[key] = hidden[start + tap.start : start + tap.stop].mean(0)
            start += len(ids)
            for lookup in taken[key]:
                lookup.pooled[tap] = self._cache[key]
        while len(self._cache) > self._cached_vectors:
            self._cache.popitem(last=False)

    def release(self, job: Job) -> None:
        del self._waiting[job]

    def drop_cache(self) -> None:
        self._cache.clear()

    @forward_pass()
    def _encode(self, prompts: list[TokenIds]) -> Vector:
        return to_host(self._run_pass(self._model, prompts).float()).numpy()
