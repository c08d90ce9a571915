"""Chooses and starts an engine that runs in this process."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import torch

from scorer_service.engine.batching import BATCH_TOKENS
from scorer_service.engine.contract import TokenIds
from scorer_service.engine.hooks.attention import Unsupported
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.reference import ReferenceRunner
from scorer_service.engine.scheduler import Runner, Scheduler
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.errors import SetupError
from scorer_service.models import check, int8
from scorer_service.models.hardware import tune_host_memory
from scorer_service.models.speed_up import speed_up

logger = logging.getLogger(__name__)

CPU_CACHE_BYTES = 2**30
# Of a GPU's free memory. The rest is for the requests that are running.
GPU_CACHE_SHARE = 0.5


def start_engine(
    wanted: str,
    load: Callable[[], Any],
    dtype: torch.dtype | None = None,
    batch_tokens: int | None = None,
    cache_bytes: int | None = None,
    opening: TokenIds = (),
    in_int8: bool = False,
) -> tuple[Scheduler, str]:
    """The engine and its name. `load` returns a new model on its device at each call.

    A model in 16 bits is widened if `dtype` is fp32. `opening` is how most prompts begin.
    """
    tune_host_memory()
    model = load()
    device = model.device
    runner: Runner | str = "the reference engine was asked for"
    if wanted != "reference":
        runner = check.why_unsupported(model.config.get_text_config()) or _checked_tree(
            model, dtype, opening, in_int8
        )
    if isinstance(runner, TreeRunner):
        runner.tree.cache_bytes = _default_cache(device) if cache_bytes is None else cache_bytes
        name = "tree"
    else:
        refuse_unless_auto(wanted, str(runner))
        if in_int8:
            raise SetupError(
                f"SCORER_DTYPE=int8 needs the tree engine, and cannot have it: {runner}"
            )
        if wanted != "reference":
            logger.warning("using the slower reference engine for this model, because %s", runner)
            del model  # The attempt has altered it.
            gc.collect()
            model = load()
        widens = dtype == torch.float32 != model.dtype
        runner, name = ReferenceRunner(model.float() if widens else model), "reference"
    return Scheduler(runner, batch_tokens or BATCH_TOKENS[device.type]), name


def refuse_unless_auto(wanted: str, reason: str | None) -> None:
    if reason and wanted == "tree":
        raise SetupError(
            f"the tree engine cannot run this model, because {reason}. Use SCORER_ENGINE=auto"
        )


def _checked_tree(
    model: Any, dtype: torch.dtype | None, opening: TokenIds, in_int8: bool
) -> TreeRunner | str:
    """Or why there is none."""
    vocabulary = model.config.get_text_config().vocab_size
    try:
        speed_up(model, dtype, int8.Int8Projection if in_int8 else None)
        expected = check.awkward_results(ReferenceRunner(model), vocabulary)
        runner = TreeRunner(HookedModel(model), CPU_CACHE_BYTES)
        if opening:
            runner.pin(opening)
        if in_int8:  # After the opening: its first token is the one that 8 bits would harm most.
            int8.quantise(model, len(opening))
        found = check.awkward_results(runner, vocabulary)
    except Unsupported as error:
        return str(error)
    except Exception as error:  # The prompts are ours, so the message holds no user's text.
        return f"its check failed with {type(error).__name__}: {str(error)[:300]}"
    precision = torch.int8 if in_int8 else model.dtype
    return check.why_different(found, expected, precision) or runner


def _default_cache(device: torch.device) -> int:
    if device.type == "cpu":
        return CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0] * GPU_CACHE_SHARE)
