import os
import signal
import time

import pytest

from scorer_service.judging.sandbox import Sandbox


def render(sandbox, source):
    return sandbox.render("prompt_file", sources=[source], variables={}, boundary="", label_sets={})


def test_an_interrupted_job_leaves_no_reply_and_a_forked_child_does_not_delay_closing():
    sandbox = Sandbox()
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)  # While the worker starts.
        with pytest.raises(KeyboardInterrupt):
            render(sandbox, "first")
    finally:
        signal.signal(signal.SIGALRM, before)
    assert render(sandbox, "second") == ["second"]

    if not (child := os.fork()):
        time.sleep(20)
        os._exit(0)
    sandbox.close()
    assert os.waitpid(child, os.WNOHANG) == (0, 0)
    os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)
