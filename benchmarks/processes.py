"""Servers that a benchmark starts on loopback, and always stops."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

START_TIMEOUT_S = 600


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port: int = probe.getsockname()[1]
    return port


@contextlib.contextmanager
def server(
    command: list[str], env: Mapping[str, str], health_url: str, folder: str | None = None
) -> Iterator[int]:
    """Yield the id of the server's process group once it is healthy."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**os.environ, **env},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not _answers(health_url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    sys.exit(f"{command} did not start:\n{log.read()[-4000:]}")
                time.sleep(0.2)
            yield process.pid
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _answers(url: str) -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


def scorer_server(
    arguments: list[str],
    settings: Mapping[str, object],
    health_url: str,
    checkout: str | None = None,
) -> contextlib.AbstractContextManager[int]:
    env = {f"SCORER_{name.upper()}": str(value) for name, value in settings.items()}
    command = [sys.executable, "-m", "scorer_service", *arguments, "--host", "127.0.0.1"]
    return server(command, env, health_url, checkout)


def _advised_libraries(python: str) -> list[Path]:
    """vLLM's manual asks for tcmalloc and Intel's OpenMP."""
    tcmalloc = Path("/usr/lib").glob("*/libtcmalloc_minimal.so.4")
    if len(found := [*tcmalloc, *Path(python).parents[1].glob("lib/libiomp5.so")]) < 2:
        sys.exit("vLLM needs Debian's libtcmalloc-minimal4, and intel-openmp in its environment")
    return found


def vllm_server(
    python: str, model: str, dtype: str, port: int
) -> contextlib.AbstractContextManager[int]:
    """`python` is the interpreter of an environment that has vLLM."""
    command = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--dtype", dtype]
    command += ["--max-model-len", "4096", "--enable-prefix-caching"]
    env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    if not torch.cuda.is_available():
        command.append("--enforce-eager")  # On a CPU, compiling made it no faster.
        command += ["--block-size", "32"]  # Its cache shares whole blocks, by default of 128.
        env |= {
            "VLLM_CPU_KVCACHE_SPACE": "2",
            "VLLM_CPU_OMP_THREADS_BIND": f"0-{torch.get_num_threads() - 1}",
            "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
            "LD_PRELOAD": ":".join(map(str, _advised_libraries(python))),
        }
    return server(command, env, f"http://127.0.0.1:{port}/health")
