"""How many threads compute on the CPU."""

import os

import joblib
import torch


def follow_cpu_limit() -> None:
    """torch counts the host's cores. In a container that may use fewer, its threads would stall."""
    if not os.environ.get("OMP_NUM_THREADS") and joblib.cpu_count() < torch.get_num_threads():
        torch.set_num_threads(joblib.cpu_count())
