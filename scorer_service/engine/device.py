"""What the hardware can do, and how it reports a full memory."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

import torch

OMP_PAUSE_SOFT = 1
# oneDNN keeps generated code for each shape that it meets. Its own limit lets that reach 650 MB.
KEPT_KERNELS = 192


def has_bfloat16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than fp32."""
    if device.type != "cpu":
        return device.type == "meta" or torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def tune_host_memory() -> None:
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(KEPT_KERNELS))
    # By default glibc returns each layer's temporaries to the kernel, and faults them in again.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, mebibytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, mebibytes * 2**20)


def dismiss_openmp_threads() -> None:
    """End the calling thread's pool, which loading started.

    With more threads than cores, idle or not, OpenMP sleeps between operations instead of spinning.
    That makes a short request half as slow again.
    """
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(OMP_PAUSE_SOFT)


@contextlib.contextmanager
def forward_pass() -> Iterator[None]:
    """Run without gradients, and report a full device as MemoryError."""
    try:
        with torch.inference_mode():
            yield
    except RuntimeError as error:
        # The CPU allocator has no exception class of its own.
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError from None
        raise
