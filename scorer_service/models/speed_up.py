"""Finds the modules of a loaded model that have a faster stand-in. Each is tried before use."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scorer_service.engine.hooks.dense import GatedMlp, RmsNorm, replace_modules
from scorer_service.engine.outputs import decoder_layers
from scorer_service.engine.projection import Projection

Project = Callable[..., Any]  # Makes a Projection, or its like, from a weight and a bias.
# From this size on, fp32 weights are held in 16 bits where that loses nothing.
LARGE_MODEL_WEIGHTS = 10**9
# The gate, the input and the output of a gated MLP. One name for the first two means one matrix.
MLP_NAMES = [
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "gate_up_proj", "down_proj"),
    ("input_linear", "input_linear", "output_linear"),
    ("w1", "w3", "w2"),
]


@torch.no_grad()
def speed_up(
    model: Any,
    dtype: torch.dtype | None = None,
    project: Project | None = None,
    mlp_trials: Sequence[bool] = (),
) -> list[bool]:
    """Also widens the model to `dtype`, a layer at a time, so that it is never held twice.

    A given `project` widens its own weights. Returns whether each MLP agreed with its stand-in.
    With those `mlp_trials` of an earlier call, no MLP's weights are read.
    """
    widens = dtype == torch.float32 != model.dtype
    widens_first = widens and not (project and model.dtype == torch.bfloat16)
    project = project or partial(Projection, compact=model.num_parameters() > LARGE_MODEL_WEIGHTS)
    known, trials = iter(mlp_trials), []

    def agree(module: nn.Module, stand_in: nn.Module, like: Tensor) -> bool:
        trials.append(next(known) if mlp_trials else _agree(module, stand_in, like))
        return trials[-1]

    for part in [*decoder_layers(model), model.get_decoder()]:
        if widens_first:
            part.float()
        replace_modules(part, partial(_gated_mlp, project, agree))
        project_linears(part, project)
        if widens:
            part.float()
        replace_modules(part, _rms_norm)
    if widens:
        model.float()
    for weight in model.parameters():
        if not weight.untyped_storage().resizable():  # It maps a file, which could be overwritten.
            weight.data = weight.data.clone()
    return trials


def project_linears(parent: nn.Module, project: Project = Projection) -> None:
    replace_modules(parent, lambda m: project(m.weight, m.bias) if _is_plain_linear(m) else None)


def _is_plain_linear(module: Any) -> bool:
    """A quantised layer is of another class, or has a `forward` of its own."""
    plain = (
        type(module) is nn.Linear and "forward" not in vars(module) and hasattr(module, "weight")
    )
    return plain and module.weight.dtype in (torch.float32, torch.bfloat16)


def _gated_mlp(project: Project, agree: Callable[..., bool], module: nn.Module) -> GatedMlp | None:
    linears: Any = {name: m for name, m in module.named_children() if _is_plain_linear(m)}
    if not (names := next((n for n in MLP_NAMES if set(n) == set(linears)), None)):
        return None
    gate, up, down = ((linears[name].weight, linears[name].bias) for name in names)
    if names[0] == names[1]:
        gate, up = zip(*((None, None) if x is None else x.chunk(2) for x in gate), strict=True)
    mlp = GatedMlp(project(*gate), project(*up), project(*down))
    return mlp if agree(module, mlp, gate[0]) else None


def _rms_norm(module: Any) -> RmsNorm | None:
    weight = getattr(module, "weight", None) if type(module).__name__.endswith("RMSNorm") else None
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.dim() != 1 or eps is None:
        return None
    ones = torch.ones_like(weight[None, None], dtype=torch.float32)
    # Asked of the module itself, as some add 1 to their weights.
    norm = RmsNorm(module(ones * 2**20).flatten().float(), eps, weight.dtype)
    return norm if _agree(module, norm, weight) else None


def _agree(module: nn.Module, stand_in: nn.Module, like: Tensor) -> bool:
    if like.is_meta:
        return True
    noise = torch.randn(1, 4, like.shape[-1], generator=torch.Generator().manual_seed(0))
    # At several sizes, as a clamp or another activation shows only at some.
    x = (noise * torch.tensor([[1], [4], [16], [64]])).to(like)
    try:
        expected = module(x)
    except TypeError:  # It takes more than one input.
        return False
    roundings = 4 * torch.finfo(like.dtype).eps + 1e-5
    if not isinstance(expected, Tensor):
        return False
    errors = (stand_in(x) - expected).float().norm(dim=-1)
    return bool((errors <= roundings * expected.float().norm(dim=-1)).all())
