"""The whole service, through the bridge, against its peers on the same token ids: make bench"""

import argparse
import asyncio
import contextlib
import importlib.util
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from benchmarks.overhead import overhead_seconds
from benchmarks.padded import score_padded
from benchmarks.processes import free_port, scorer_server, vllm_server
from benchmarks.timing import Ceiling, median_seconds, needed_flops, report
from benchmarks.workloads import WORKLOADS, Workload, request_body, words
from scorer_service.access.key_file import new_key
from scorer_service.engine.contract import Prompt, label_branches
from scorer_service.formats import system_one
from scorer_service.judging.chat_tokenizer import ChatTokenizer
from scorer_service.judging.reading import State
from scorer_service.judging.readouts.plain import Plain
from scorer_service.models import checkpoint
from scorer_service.models.hardware import choose_device, choose_dtype
from scorer_service.rpc.requests import read_request

KEY = new_key()


class Case(NamedTuple):
    body: dict[str, Any]
    prompts: list[Prompt]


Runner = Callable[[Sequence[Case]], Awaitable[object]]


class Bench:
    def __init__(self, arguments: argparse.Namespace, session: aiohttp.ClientSession) -> None:
        self.arguments = arguments
        self.session = session
        self.device = choose_device("auto")
        self.dtype = choose_dtype("auto", self.device)
        self.config = checkpoint.load_config(arguments.model)
        self.plain = Plain(ChatTokenizer(checkpoint.load_tokenizer(arguments.model)))
        self.rng = random.Random(0)
        self.runners: dict[str, Runner] = {}

    def start_scorer(
        self,
        stack: contextlib.ExitStack,
        readout: str,
        checkout: str | None = None,
        dtype: str = "auto",
    ) -> Runner:
        port = free_port()
        data_dir = stack.enter_context(tempfile.TemporaryDirectory())
        settings = {"api_key": KEY, "data_dir": data_dir, "readout": readout, "port": port}
        settings["dtype"] = dtype
        arguments = ["serve", "--model", self.arguments.model, "--grpc-port", "0"]
        stack.enter_context(
            scorer_server(arguments, settings, f"http://127.0.0.1:{port}/health", checkout)
        )
        return partial(self._ask_scorer, f"http://127.0.0.1:{port}/v1/systemone")

    def start_peers(self, stack: contextlib.ExitStack) -> None:
        model = self.arguments.model
        self.runners["scorer"] = self.start_scorer(stack, "plain")
        if readout := self.arguments.readout:
            self.runners[readout] = self.start_scorer(stack, readout)
        if precision := self.arguments.dtype:
            self.runners[precision] = self.start_scorer(stack, "plain", dtype=precision)
        if self.arguments.against:
            self.runners["other"] = self.start_scorer(stack, "plain", self.arguments.against)
        if self.arguments.vllm_python:
            port, dtype = free_port(), str(self.dtype).removeprefix("torch.")
            group = stack.enter_context(vllm_server(self.arguments.vllm_python, model, dtype, port))
            os.killpg(group, signal.SIGSTOP)
            url = f"http://127.0.0.1:{port}/v1/completions"
            self.runners["vLLM"] = partial(self._ask_vllm, url, group)

        if self.arguments.llama:
            python, weights = self.arguments.llama
            command = [python, "-P", str(Path(__file__).with_name("llama_peer.py")), weights]
            peer = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            self.runners["llama.cpp"] = partial(self._ask_llama, stack.enter_context(peer))
        if self.arguments.padded_rounds:
            stock: Any = checkpoint.load_weights(model, self.dtype)
            self.runners["padded"] = partial(self._ask_padded, stock.to(self.device))

    def draw(self, workload: Workload, state: str = "") -> list[Case]:
        cases = []
        for _ in range(workload.clients):
            body = request_body(workload, self.rng, state)
            request = read_request(system_one.to_rpc(body))
            shared = State(request.state)
            prompts = [
                self.plain.prompt(question, shared)
                for question in request.questions
                if not isinstance(question, str)
            ]
            cases.append(Case(body, prompts))
        return cases

    async def compare(self, name: str) -> float:
        rounds = dict.fromkeys(self.runners, self.arguments.rounds)
        rounds["padded"] = self.arguments.padded_rounds
        ceiling = Ceiling(self.device, self.dtype)
        draw = partial(self.draw, WORKLOADS[name])
        seconds = await median_seconds(self.runners, draw, rounds, ceiling.measure)
        prompts = [prompt for case in self.draw(WORKLOADS[name]) for prompt in case.prompts]
        # The template's start is the same for every state, so it is always cached.
        flops = needed_flops(self.config, prompts, len(self.plain.opening))
        report(name, seconds, flops, ceiling.flops)
        return seconds["scorer"]

    async def compare_cached(self) -> None:
        workload, ask = Workload(1000, 1), self.runners["scorer"]
        seen: list[str] = []

        async def on_state(state: str) -> None:
            seen.append(state)
            await ask(self.draw(workload, state))

        runners = {
            "cached": lambda _: on_state(seen[-1]),
            "cold": on_state,
        }
        await on_state(words(self.rng, 1000))
        rounds = dict.fromkeys(runners, self.arguments.rounds)
        report("cached", await median_seconds(runners, partial(words, self.rng, 1000), rounds))

    async def _post(self, url: str, body: object) -> None:
        async with self.session.post(url, json=body) as response:
            if not response.ok:
                sys.exit(f"{url} answered {response.status}: {await response.text()}")
            await response.read()

    async def _ask_scorer(self, url: str, cases: Sequence[Case]) -> None:
        await asyncio.gather(*(self._post(url, case.body) for case in cases))

    async def _ask_vllm(self, url: str, group: int, cases: Sequence[Case]) -> None:
        """One prompt for each label prefix, all sent at once. Its prefix cache is on."""
        options = {"model": self.arguments.model, "max_tokens": 1, "logprobs": 1}
        bodies = [
            options | {"prompt": prompt.token_ids + prefix, "logprob_token_ids": following}
            for case in cases
            for prompt in case.prompts
            for prefix, following in label_branches(prompt.labels).items()
        ]
        os.killpg(group, signal.SIGCONT)  # It polls when idle, which would slow the others.
        await asyncio.gather(*(self._post(url, body) for body in bodies))
        os.killpg(group, signal.SIGSTOP)

    async def _ask_llama(self, peer: Any, cases: Sequence[Case]) -> None:
        prompts = [prompt for case in cases for prompt in case.prompts]
        ids = [p.token_ids + prefix for p in prompts for prefix in label_branches(p.labels)]
        print(json.dumps(ids), file=peer.stdin, flush=True)
        if not peer.stdout.readline():
            sys.exit("llama.cpp has stopped")

    async def _ask_padded(self, stock: Any, cases: Sequence[Case]) -> None:
        score_padded(stock, [prompt for case in cases for prompt in case.prompts])


async def main(arguments: argparse.Namespace) -> None:
    connector = aiohttp.TCPConnector(force_close=True)
    headers = {"Authorization": f"Bearer {KEY}"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        bench = Bench(arguments, session)
        with contextlib.ExitStack() as stack:
            bench.start_peers(stack)
            for runner in [*bench.runners.values()] * 2:
                await runner(bench.draw(WORKLOADS["single"]))
            print(f"{arguments.model}; vLLM and the ceiling are in {bench.dtype}")
            for name in arguments.only:
                if name == "cached":
                    await bench.compare_cached()
                    continue
                seconds = await bench.compare(name)
                if name == "ticket":
                    bodies = [bench.draw(WORKLOADS[name])[0].body for _ in range(200)]
                    overhead = await overhead_seconds(bench.plain, bodies)
                    print(f"{'overhead':<12}{overhead * 1000:.1f} ms, {overhead / seconds:.2%}")


if __name__ == "__main__":
    names = [*WORKLOADS, "cached"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--readout", help="time that readout as well")
    parser.add_argument("--dtype", help="time that precision as well")
    parser.add_argument("--against", metavar="DIR", help="another checkout, to time as a peer")
    parser.add_argument("--llama", nargs=2, metavar=("PYTHON", "GGUF"), help="see llama_peer.py")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--padded-rounds", type=int, default=1, help="it is slow; 0 leaves it out")
    parser.add_argument(
        "--vllm-python",
        default=sys.executable if importlib.util.find_spec("vllm") else None,
        help="the interpreter of an environment that has vLLM",
    )
    asyncio.run(main(parser.parse_args()))
