"""Fine-tunes a sentence encoder, so that each text lies nearest to the text of its option.

The options' texts pass through the encoder too, so few labels go further than with a linear head.
"""

import asyncio
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from scorer_service.engine.contract import Lesson, Prompt, TunedWeights
from scorer_service.engine.device_thread import DeviceThread
from scorer_service.engine.encoder_passes import EncoderPass

LEARNING_RATE = 1e-4
WARM_UP_SHARE = 0.1
COSINE_SCALE = 10
BATCH_ROWS, BATCH_TOKENS = 32, 4096
BATCH_OPTIONS = 96
# 200 rows are seen eight times each, and 2,000 three times.
EPOCHS_FOR_ONE_ROW, MOST_EPOCHS = 113, 8


class EncoderTuner:
    def __init__(
        self, load: Callable[[], Any], run_pass: EncoderPass, thread: DeviceThread, rounds: bool
    ) -> None:
        """`load` gives a new copy of the encoder in fp32. If it `rounds`, products are in bf16."""
        self._load, self._run_pass, self._thread, self._rounds = load, run_pass, thread, rounds

    def steps(self, lesson: Lesson) -> int:
        return math.prod(_epochs_and_batches(lesson))

    async def tune(self, lesson: Lesson, advance: Callable[[int], None]) -> TunedWeights:
        """Each step takes a turn on the device, so requests are answered in between."""
        steps = self._train(lesson)
        try:
            while not (tuned := await asyncio.wrap_future(self._thread.run_soon(steps.__next__))):
                advance(1)
        except torch.OutOfMemoryError:
            raise MemoryError from None
        return tuned

    def _train(self, lesson: Lesson) -> Iterator[TunedWeights | None]:
        """None after each step, and then the result. Without dropout, `rng` is all its chance."""
        model, rng, total = self._load(), np.random.default_rng(0), self.steps(lesson)
        weights = {name: w.requires_grad_() for name, w in tunable(model).items()}
        optimiser = torch.optim.AdamW(weights.values(), LEARNING_RATE, fused=True)
        epochs, batches = _epochs_and_batches(lesson)
        order = (np.array_split(rng.permutation(len(lesson.texts)), batches) for _ in range(epochs))
        for step, batch in enumerate(batch for epoch in order for batch in epoch):
            rising, falling = (step + 1) / WARM_UP_SHARE, (total - step) / (1 - WARM_UP_SHARE)
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * min(rising, falling, total) / total
            self._loss(model, lesson, batch, rng).backward()
            nn.utils.clip_grad_norm_(weights.values(), 1)
            optimiser.step()
            optimiser.zero_grad()
            yield None
        stored = safetensors.torch.save({n: w.detach().half().cpu() for n, w in weights.items()})
        yield TunedWeights(hashlib.sha256(stored).hexdigest()[:16], lambda: stored)

    def _loss(self, model: Any, lesson: Lesson, batch: Any, rng: np.random.Generator) -> Tensor:
        targets = lesson.targets[batch]
        # Of very many options: the batch's own, and others by chance.
        shown = np.lexsort([rng.random(targets.shape[1]), -targets.max(0)])[:BATCH_OPTIONS]
        # A step's memory grows with its tokens, and descriptions can be long.
        room = np.cumsum([lesson.options[option].length for option in shown]) <= BATCH_TOKENS
        shown = shown[: max(room.sum(), len(set(targets.argmax(1))) + 1)]
        texts = [(windows := lesson.texts[row])[int(rng.integers(len(windows)))] for row in batch]
        vectors = self._vectors(model, [*texts, *(lesson.options[option] for option in shown)])
        cosines = vectors[: len(batch)] @ vectors[len(batch) :].T
        return cross_entropy(COSINE_SCALE * cosines, torch.tensor(targets[:, shown]).to(cosines))

    def _vectors(self, model: Any, prompts: Sequence[Prompt]) -> Tensor:
        """[prompts, size], of unit length."""
        order = sorted(range(len(prompts)), key=lambda at: -prompts[at].length)
        rows = [prompts[at].own for at in order]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=self._rounds):
            hidden = self._run_pass(model, rows)
        states = dict(zip(order, hidden.float().split(list(map(len, rows))), strict=True))
        taps = (prompt.taps[0] for prompt in prompts)
        return normalize(torch.stack([states[i][a:b].mean(0) for i, (_, a, b) in enumerate(taps)]))


def tunable(model: nn.Module) -> dict[str, Tensor]:
    """All but the tables of embeddings. Words that the rows lack would fall behind the others."""
    tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
    return {name: weight for name, weight in model.named_parameters() if id(weight) not in tables}


def _epochs_and_batches(lesson: Lesson) -> tuple[int, int]:
    rows, tokens = len(lesson.texts), sum(windows[0].length for windows in lesson.texts)
    epochs = min(max(round(EPOCHS_FOR_ONE_ROW / math.sqrt(rows)), 1), MOST_EPOCHS)
    return epochs, math.ceil(max(rows / BATCH_ROWS, tokens / BATCH_TOKENS))
