"""Chooses and prepares the device, and says what it lacks before anything downloads."""

import ctypes
import logging
import os
import platform
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path
from typing import Any, cast

import torch

from scorer_service.engine.device import has_bfloat16
from scorer_service.errors import SetupError
from scorer_service.models.host_limits import host_memory_bytes
from scorer_service.models.speed_up import LARGE_MODEL_WEIGHTS

logger = logging.getLogger(__name__)

OMP_PAUSE_SOFT = 1
# oneDNN keeps generated code for each shape that it meets. Its own limit lets that reach 650 MB.
KEPT_KERNELS = 192
GIB = 2**30
# The least that a GPU needs beside the weights and the cache, for the requests that are running.
WORKING_BYTES = GIB
LOADING_FACTOR = 1.2  # On a CPU, some weights are held twice while they are repacked.
CPU_CACHE_BYTES = CPU_CHUNK_BYTES = GIB
# To suggest for a small machine: tested models, largest first, with their numbers of weights.
SMALL_MODELS = {
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": 1_711_376_384,
    "ibm-granite/granite-4.0-350m": 352_379_904,
}
USE_THE_CPU = "or set SCORER_DEVICE=cpu"


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    with warnings.catch_warnings(record=True) as caught:  # That is how torch says why.
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if any("driver" in str(w.message) and "too old" in str(w.message) for w in caught):
        problem = (
            f"the NVIDIA driver is too old for this torch, which is built for CUDA "
            f"{torch.version.cuda}. Update the driver, or install a torch for an older CUDA"
        )
        if name != "auto":
            raise SetupError(problem)
        logger.warning("using the CPU, because %s", problem)
    if name == "auto" and not count:
        return torch.device("cpu")
    device = torch.device("cuda" if name == "auto" else name)
    if (device.index or 0) >= count:
        raise SetupError(f"SCORER_DEVICE is {name}, but torch sees {count} CUDA devices")
    _check_card(device)
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """With int8, that of all but the linear layers."""
    if name == "int8" and device.type != "cpu":
        raise SetupError(
            "SCORER_DTYPE=int8 is for a CPU; set SCORER_DEVICE=cpu or SCORER_DTYPE=auto"
        )
    if name == "bfloat16" and device.type == "cuda" and not has_bfloat16(device):
        fitting = _model_that_fits(torch.cuda.mem_get_info(device)[0], torch.float32)
        raise SetupError(
            f"{torch.cuda.get_device_name(device)} cannot compute in bfloat16. Set "
            f"SCORER_DTYPE=auto, with a model that fits in float32{fitting}, {USE_THE_CPU}"
        )
    if name in ("auto", "int8"):
        return torch.bfloat16 if has_bfloat16(device) else torch.float32
    return {"float32": torch.float32, "bfloat16": torch.bfloat16}[name]


def require_room(
    device: torch.device, parameters: int, dtype: torch.dtype, model: str, adapted: bool = False
) -> None:
    if device.type == "cpu":
        # A large model's weights are held in 16 bits even where it computes in 32.
        compact = parameters > LARGE_MODEL_WEIGHTS and not adapted
        needed = _needed_bytes(
            int(parameters * LOADING_FACTOR), torch.bfloat16 if compact else dtype
        )
        if needed > (memory := host_memory_bytes()):
            raise SetupError(
                f"{model} needs {needed / GIB:.1f} GiB of memory, but this machine or container "
                f"has {memory / GIB:.1f} GiB. Give it more, or choose a smaller --model"
                f"{_model_that_fits(int(memory / LOADING_FACTOR), torch.bfloat16)}"
            )
        return
    free, needed = torch.cuda.mem_get_info(device)[0], _needed_bytes(parameters, dtype)
    if needed > free:
        why = "" if has_bfloat16(device) else " in float32, as this card has no bfloat16"
        raise SetupError(
            f"{model} needs {needed / GIB:.1f} GiB{why}, but {torch.cuda.get_device_name(device)} "
            f"has {free / GIB:.1f} GiB free. Choose a smaller --model"
            f"{_model_that_fits(free, dtype)}, {USE_THE_CPU}"
        )


def divide_memory(device: torch.device, cache_bytes: int | None) -> tuple[int, int]:
    """The bytes for the cache, unless they are given, and for one chunk. Call it after loading."""
    if device.type == "cpu":
        return CPU_CACHE_BYTES if cache_bytes is None else cache_bytes, CPU_CHUNK_BYTES
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    if cache_bytes is None:
        cache_bytes = max(min(free // 2, free - WORKING_BYTES), 0)
    # The other half is for a chunk's logits, and for what unfinished requests have computed.
    return cache_bytes, max(free - cache_bytes, WORKING_BYTES) // 2


def _needed_bytes(parameters: int, dtype: torch.dtype) -> int:
    return parameters * dtype.itemsize + WORKING_BYTES


def _model_that_fits(free: int, dtype: torch.dtype) -> str:
    fitting = (name for name, size in SMALL_MODELS.items() if _needed_bytes(size, dtype) <= free)
    return next((f", such as {name}" for name in fitting), "")


def _check_card(device: torch.device) -> None:
    major, minor = torch.cuda.get_device_capability(device)
    built_for = (int(arch.partition("_")[2].rstrip("af")) for arch in torch.cuda.get_arch_list())
    if not torch.version.hip and major * 10 + minor < (oldest := min(built_for, default=0)):
        raise SetupError(
            f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, and "
            f"this torch needs {oldest / 10}. Install a torch for an older CUDA, {USE_THE_CPU}"
        )


def hide_unusable_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """transformers calls flash-linear-attention wherever it is installed, and so would fail."""
    # Triton builds a small launcher in C for each kernel.
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    compiles = compiler and Path(sysconfig.get_path("include"), "Python.h").exists()
    if device.type == "cuda" and not compiles:
        logger.warning(
            "Triton finds no C compiler or no Python.h, so recurrent layers run more slowly. "
            "Install gcc and Python's headers"
        )
    if not (device.type == "cuda" and dtype == torch.bfloat16 and compiles):
        sys.modules.setdefault("fla", cast(Any, None))  # Importing it now fails.


def tune_host_memory() -> None:
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))
    # By default glibc returns each layer's temporaries to the kernel, and faults them in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, mebibytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)


def return_spare_memory() -> None:
    """Loading leaves holes in the heap, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def dismiss_openmp_threads() -> None:
    """End the calling thread's pool, which loading started.

    With more threads than cores, idle or not, OpenMP sleeps between operations instead of spinning.
    That makes a short request half as slow again.
    """
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(OMP_PAUSE_SOFT)
