"""llama.cpp as a peer. It runs in an environment that has llama-cpp-python, and nothing of ours.

Each line of input is a JSON list of prompts. Each prompt reuses what it shares with the last one.
"""

import json
import os
import sys

from llama_cpp import Llama

if __name__ == "__main__":
    cores = os.cpu_count()
    model = Llama(
        sys.argv[1],
        n_ctx=4096,
        n_threads=cores,
        n_threads_batch=cores,
        flash_attn=True,
        verbose=False,
    )
    for line in sys.stdin:
        for prompt in sorted(json.loads(line)):
            cached = model.input_ids[: model.n_tokens].tolist()
            model.n_tokens = Llama.longest_token_prefix(cached, prompt[:-1])
            model.eval(prompt[model.n_tokens :])
        print(flush=True)
