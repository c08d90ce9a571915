"""Plain transformers: one whole, unpadded prompt at a time. It is the oracle for the tree."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scorer_service.engine.contract import Prompt, TokenIds
from scorer_service.engine.device import forward_pass
from scorer_service.engine.job import Job, Lookup
from scorer_service.engine.outputs import decoder_layers, give_logits_in_float32, tapping, to_host


class ReferenceRunner:
    def __init__(self, model: Any) -> None:
        if model.dtype != torch.float32:
            give_logits_in_float32(model)
        self._model = model
        self.layers = len(decoder_layers(model))
        self._passes: dict[Job, deque[tuple[Prompt, TokenIds, Lookup]]] = {}
        self._remaining: dict[Job, int] = {}

    def admit(self, job: Job) -> None:
        self._passes[job] = deque(
            (prompt, prefix, lookup)
            for prompt, lookups in zip(job.prompts, job.lookups, strict=True)
            for prefix, lookup in lookups.items()
        )
        self._remaining[job] = sum(p.length + len(prefix) for p, prefix, _ in self._passes[job])

    def remaining_tokens(self, job: Job) -> int:
        return self._remaining[job]

    def run(self, shares: Mapping[Job, int]) -> None:
        """A prompt cannot be split here, so each job advances by one whole pass."""
        for job in shares:
            if self._passes[job]:
                prompt, prefix, lookup = self._passes[job][0]
                self._look_up(prompt.token_ids + prefix, lookup)
                self._passes[job].popleft()
                self._remaining[job] -= prompt.length + len(prefix)
                job.trace.computed_tokens += prompt.length + len(prefix)

    def release(self, job: Job) -> None:
        del self._passes[job], self._remaining[job]

    def drop_cache(self) -> None:
        """Nothing is kept between passes."""

    @forward_pass()
    def _look_up(self, token_ids: TokenIds, lookup: Lookup) -> None:
        hidden: dict[int, Tensor] = {}
        inputs = torch.tensor([token_ids], device=self._model.device)
        last = torch.tensor([-1], device=inputs.device)  # Given a count, some layers skip rows.
        with tapping(self._model, {tap.layer for tap in lookup.taps}, hidden.__setitem__):
            logits = self._model(input_ids=inputs, use_cache=False, logits_to_keep=last).logits
        values = to_host(logits[0, -1].float().log_softmax(-1)[lookup.next_tokens])
        lookup.log_probs = dict(zip(lookup.next_tokens, values.tolist(), strict=True))
        for tap in lookup.taps:
            span = hidden[tap.layer][tap.start : tap.stop]
            lookup.pooled[tap] = to_host(span.float().mean(0)).numpy()
