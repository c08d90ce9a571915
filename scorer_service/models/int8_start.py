"""Starts the tree engine in int8: from what an earlier start kept, or by quantising anew."""

import gc
import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from scorer_service.engine.contract import Prompt, TokenIds
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.job import Job
from scorer_service.engine.scheduler import run_alone
from scorer_service.engine.tree.memory import Carry, Memory
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.errors import SetupError
from scorer_service.judging.answers import softmax
from scorer_service.models import check, int8
from scorer_service.models.engines import why_failed
from scorer_service.models.hardware import CPU_CACHE_BYTES
from scorer_service.models.int8_kernel import OtherLayout, release_blanks
from scorer_service.models.int8_store import Damaged, Int8Store, Manifest
from scorer_service.models.speed_up import speed_up

logger = logging.getLogger(__name__)

OPENING = "opening"  # It is computed in 16 bits: its first token is the one that 8 bits harm most.


class Int8Start:
    def __init__(self, store: Int8Store, dtype: torch.dtype, opening: TokenIds) -> None:
        self._store, self._dtype, self._opening = store, dtype, opening
        self._project = partial(int8.Int8Projection, dtype=dtype)

    def runner(
        self,
        load: Callable[[bool], Any],
        digests: list[str],
        samples: Sequence[Prompt],
        bound: float,
    ) -> TreeRunner | str:
        """Or why there is none. `load(True)` reads all weights, to fill in `digests`."""
        drift = self._store.drift()
        if drift is not None and drift > bound:
            return _too_far(drift, bound)
        if drift is not None and (manifest := self._store.manifest()):
            try:
                runner = self._restored(load(False), manifest)
                digests[:] = manifest.digests
                return runner
            except Damaged as name:
                logger.warning("%s in %s is damaged, and is made anew", name, self._store.folder)
            except OtherLayout:
                logger.info("the int8 weights that were kept are for another kind of CPU")
            gc.collect()
        logger.info("quantising to int8, once; the result is kept in %s", self._store.folder)
        model = load(True)
        try:
            found = self._quantised(model, digests, samples)
        except Exception as error:
            found = why_failed(error)
            release_blanks()
            if drift is not None:  # A passing fault must not change a server's precision.
                raise SetupError(f"could not quantise the model again, because {found}") from error
        if not isinstance(found, str):
            if drift is None:
                self._store.write_drift(drift := found[1])
            logger.info("int8 moves the answers to sample questions by %.3f on average", drift)
            if drift <= bound:
                return found[0]
            found = _too_far(drift, bound)
        self._store.discard_tensors()
        return found

    def _restored(self, model: Any, manifest: Manifest) -> TreeRunner:
        speed_up(model, self._dtype, self._project, manifest.mlp_trials)
        runner = TreeRunner(HookedModel(model), CPU_CACHE_BYTES)
        for names in manifest.groups:
            int8.install(model, names, int8.Quantised(**self._store.read(names[0])))
        int8.leave_the_rest(model)
        carries = {name: x.clone() for name, x in self._store.read(OPENING).items()}
        keys = carries.pop("keys")
        by_layer = {int(layer): Carry(x, x.nbytes) for layer, x in carries.items()}
        runner.pin(self._opening, Memory([keys], by_layer))
        return runner

    def _quantised(
        self, model: Any, digests: list[str], samples: Sequence[Prompt]
    ) -> tuple[TreeRunner, float] | str:
        baseline = check.Check(model, self._dtype)
        trials = speed_up(model, self._dtype, self._project)
        runner = TreeRunner(HookedModel(model), CPU_CACHE_BYTES)
        runner.pin(baseline.opening)
        with int8.watching(model):
            opening = runner.pin(self._opening) if self._opening else Memory()
            if (tokens := len(self._opening)) < int8.FEWEST_SAMPLE_TOKENS:
                run_alone(runner, Job([baseline.sample], ""), tokens := baseline.sample.length)
        exact, groups = _probabilities(runner, samples), []
        for names, quantised in int8.quantised_groups(model, tokens):
            self._store.write(names[0], quantised._asdict())
            int8.install(model, names, quantised)
            groups.append(names)
        int8.leave_the_rest(model)
        if reason := baseline.why_different(runner, torch.int8):
            self._store.write_drift(1)  # The most that there can be, so that auto tries only once.
            return reason
        pairs = zip(exact, _probabilities(runner, samples), strict=True)
        changes = [np.abs(np.subtract(*pair)).max() for pair in pairs]
        carries = {str(layer): carry.value for layer, carry in opening.carries.items()}
        if opening.pieces and all(isinstance(value, Tensor) for value in carries.values()):
            self._store.write(OPENING, carries | {"keys": torch.cat(opening.pieces)})
            self._store.write_manifest(digests, trials, groups)
        else:  # Only the weights in 16 bits can give this opening again.
            self._store.discard_tensors()
        return runner, float(np.mean(changes or [1]))


def _probabilities(runner: TreeRunner, prompts: Sequence[Prompt]) -> list[tuple[float, ...]]:
    results = run_alone(runner, Job(prompts, ""), 256)
    runner.drop_cache()
    return [softmax(result.log_probs) for result in results]


def _too_far(drift: float, bound: float) -> str:
    return f"it moves this model's answers by {drift:.3f} on average, and {bound} is allowed"
