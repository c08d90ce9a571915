"""What the hardware can do, and how it reports a full memory or a lasting fault."""

import contextlib
from collections.abc import Iterator

import torch


def has_bfloat16(device: torch.device) -> bool:
    """Whether bf16 products run in hardware. Emulated, they are slower than fp32."""
    if device.type != "cpu":
        return device.type == "meta" or torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def cuda_is_lost() -> bool:
    """After some errors, such as a bad address, every CUDA call fails until the process ends."""
    try:
        for index in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(index):  # Asking another card would take memory on it.
                torch.cuda.synchronize(index)
    except RuntimeError:
        return True
    return False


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
