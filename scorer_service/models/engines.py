"""Chooses and starts an engine that runs in this process."""

import gc
import logging
from collections.abc import Callable
from typing import Any

import torch

from scorer_service.engine.batching import BATCH_TOKENS
from scorer_service.engine.contract import TokenIds
from scorer_service.engine.device import cuda_is_lost
from scorer_service.engine.hooks.attention import Unsupported
from scorer_service.engine.hooks.kernels import unbind_fla
from scorer_service.engine.hooks.model import HookedModel
from scorer_service.engine.reference import ReferenceRunner
from scorer_service.engine.scheduler import Runner, Scheduler
from scorer_service.engine.tree.runner import TreeRunner
from scorer_service.errors import SetupError
from scorer_service.models import check
from scorer_service.models.hardware import CPU_CACHE_BYTES, divide_memory, tune_host_memory
from scorer_service.models.speed_up import speed_up

logger = logging.getLogger(__name__)


def start_engine(
    wanted: str,
    load: Callable[[], Any],
    dtype: torch.dtype | None = None,
    batch_tokens: int | None = None,
    cache_bytes: int | None = None,
    opening: TokenIds = (),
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
            model, dtype, opening
        )
    if isinstance(runner, TreeRunner):
        return tree_engine(runner, device, batch_tokens, cache_bytes), "tree"
    refuse_unless_auto(wanted, str(runner))
    if wanted != "reference":
        logger.warning("using the slower reference engine for this model, because %s", runner)
        del model  # The attempt has altered it.
        gc.collect()
        model = load()
    unbind_fla(model)  # The last resort must not need a kernel that may just have failed.
    widens = dtype == torch.float32 != model.dtype
    runner = ReferenceRunner(model.float() if widens else model)
    return Scheduler(runner, batch_tokens or BATCH_TOKENS[device.type]), "reference"


def tree_engine(
    runner: TreeRunner, device: torch.device, batch_tokens: int | None, cache_bytes: int | None
) -> Scheduler:
    runner.tree.cache_bytes, runner.chunk_size.most_bytes = divide_memory(device, cache_bytes)
    return Scheduler(runner, batch_tokens or BATCH_TOKENS[device.type])


def refuse_unless_auto(wanted: str, reason: str | None) -> None:
    if reason and wanted == "tree":
        raise SetupError(
            f"the tree engine cannot run this model, because {reason}. Use SCORER_ENGINE=auto"
        )


def _checked_tree(model: Any, dtype: torch.dtype | None, opening: TokenIds) -> TreeRunner | str:
    """Or why there is none."""
    rebind_fla = unbind_fla(model)  # A kernel cannot be its own baseline.
    try:
        baseline = check.Check(model, dtype)
        speed_up(model, dtype)
        hooked = HookedModel(model)
    except Exception as error:
        return why_failed(error)

    fastest, reasons = hooked.kernels, list[str]()
    for kernels in fastest.steps_down():
        hooked.kernels = kernels
        if kernels.uses_fla:
            rebind_fla()  # For the recurrent layers that run transformers' own code.
        else:
            unbind_fla(model)
        if kernels.uses_fla and not reasons:
            logger.info(
                "compiling flash-linear-attention's kernels. The first start can take minutes; "
                "later ones find them in Triton's cache"
            )
        runner = TreeRunner(hooked, CPU_CACHE_BYTES)
        try:
            if opening:
                runner.pin(opening)
            reason = baseline.why_different(runner, model.dtype)
        except Exception as error:
            reason = why_failed(error)
        if reason:
            reasons.append(reason)
            continue
        if reasons:
            logger.warning(
                "the tree engine runs more slowly, without %s, because otherwise %s",
                " and ".join(name for name in fastest.names if name not in kernels.names),
                "; or ".join(dict.fromkeys(reasons)),
            )
        return runner
    return reasons[-1]


def why_failed(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    # The prompts are ours, so the message holds no user's text.
    cause = f"{type(error).__name__}: {str(error)[:300]}"
    if cuda_is_lost():  # Nothing else can be tried in this process.
        raise SetupError(
            f"the start-up check left CUDA unusable, with {cause}\n"
            "SCORER_ENGINE=reference does without the tree engine's kernels."
        ) from error
    return f"its check failed with {cause}"
