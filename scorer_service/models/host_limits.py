"""The cores and the memory that this process may use, in a container too."""

import os
from pathlib import Path

import joblib
import psutil
import torch

# Of cgroups 2 and 1. In a container, these are its own.
MEMORY_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)


def host_memory_bytes() -> int:
    limits = (path.read_text().strip() for path in MEMORY_LIMITS if path.exists())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdigit, limits))])


def follow_cpu_limit() -> None:
    """torch counts the host's cores. In a container that may use fewer, its threads would stall."""
    if not os.environ.get("OMP_NUM_THREADS") and joblib.cpu_count() < torch.get_num_threads():
        torch.set_num_threads(joblib.cpu_count())
