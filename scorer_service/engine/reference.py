"""Plain transformers: one whole, unpadded prompt at a time. It is the oracle for the tree."""

from collections import deque
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from scorer_service.engine.contract import Prompt, TokenIds
from scorer_service.engine.device import forward_pass
from scorer_service.engine.head import VocabularyHead, fill_reads
from scorer_service.engine.job import Job, Read


class _LastPositionHead(nn.Module):
    """Stands in for the output layer, so the model's own logit scaling and caps still apply."""

    def __init__(self, output: nn.Linear) -> None:
        super().__init__()
        self.head = VocabularyHead(output.weight, output.bias)
        self.hidden = torch.empty(0)

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden[:, -1].clone()
        return self.head.forward(hidden[:, -1:])


class ReferenceRunner:
    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._device = device
        self._model: nn.Module = model
        self._model.to(device)
        self._head = _LastPositionHead(model.get_output_embeddings())
        model.set_output_embeddings(self._head)
        self._passes: dict[Job, deque[tuple[Prompt, TokenIds, Read]]] = {}
        self._remaining: dict[Job, int] = {}

    def admit(self, job: Job) -> None:
        self._passes[job] = deque(
            (prompt, prefix, read)
            for prompt, reads in zip(job.prompts, job.reads, strict=True)
            for prefix, read in reads.items()
        )
        self._remaining[job] = sum(p.length + len(prefix) for p, prefix, _ in self._passes[job])

    def remaining_tokens(self, job: Job) -> int:
        return self._remaining[job]

    def run(self, shares: Mapping[Job, int]) -> None:
        """A prompt cannot be split here, so each job advances by one whole pass."""
        for job in shares:
            if not self._passes[job]:
                continue
            prompt, prefix, read = self._passes[job][0]
            with forward_pass():
                token_ids = torch.tensor([prompt.token_ids + prefix], device=self._device)
                logits = self._model(input_ids=token_ids, use_cache=False).logits[0, -1]
                fill_reads([read], logits.log_softmax(-1)[read.next_tokens], self._head.hidden)
            self._passes[job].popleft()
            self._remaining[job] -= prompt.length + len(prefix)
            job.trace.computed_tokens += prompt.length + len(prefix)

    def release(self, job: Job) -> None:
        del self._passes[job], self._remaining[job]

    def drop_cache(self) -> None:
        """Nothing is kept between passes."""
