"""Mixed load with cancellations and a kill -9, then an audit: python -m benchmarks.soak"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.processes import free_port, scorer_server
from benchmarks.workloads import Workload, request_body
from scorer_service.access.key_file import new_key
from scorer_service.access.keys import add_key, find_key
from scorer_service.access.schema import charges
from scorer_service.access.store import Store
from scorer_service.client.channel import Channel
from scorer_service.errors import ScorerError
from scorer_service.formats import system_one
from scorer_service.settings import Settings

KEY, CREDIT = new_key(), 10**9
SHAPES = {Workload(10, 1): 70, Workload(30, 3): 20, Workload(300, 1): 5, Workload(5, 1, 30): 2}
SHAPES[Workload(10, 0)] = 3  # It has no question, so it is refused.
CLEAN = {"answered", "cancelled", "INVALID_REQUEST", "OVERLOADED", "UNAVAILABLE"}
REASONS = {400: "INVALID_REQUEST", 422: "INVALID_REQUEST", 429: "OVERLOADED", 503: "UNAVAILABLE"}
CANCELLED_SHARE = 0.2
MOST_GROWTH = 1.05


class Outcome(NamedTuple):
    name: str
    tokens: int = 0


class Load:
    def __init__(self, session: aiohttp.ClientSession, upstream: Channel) -> None:
        self._session, self._upstream, self._rng = session, upstream, random.Random(0)
        self.outcomes: dict[str, Outcome] = {}

    async def client(self, numbers: Iterator[int]) -> None:
        rng = self._rng
        for number in numbers:
            [shape], id_ = rng.choices(list(SHAPES), list(SHAPES.values())), f"soak-{number}"
            send = rng.choice([self._grpc, self._system_one, self._decisions])
            patience_s = rng.uniform(0, 0.5) if rng.random() < CANCELLED_SHARE else None
            headers = {"authorization": f"Bearer {KEY}", "x-request-id": id_}
            try:
                tokens = await asyncio.wait_for(send(request_body(shape, rng), headers), patience_s)
                self.outcomes[id_] = Outcome("answered", tokens)
            except TimeoutError:
                self.outcomes[id_] = Outcome("cancelled" if patience_s else "hung")
            except ScorerError as refusal:
                self.outcomes[id_] = Outcome(refusal.reason)
                await asyncio.sleep(2 * (refusal.retry_after_s or 0))

    async def _grpc(self, body: dict[str, Any], headers: dict[str, str]) -> int:
        response = await self._upstream.evaluate(system_one.to_rpc(body), tuple(headers.items()))
        return response.usage.input_tokens

    async def _system_one(self, body: dict[str, Any], headers: dict[str, str]) -> int:
        return (await self._usage("/v1/systemone", body, headers))["input_tokens"]

    async def _decisions(self, body: dict[str, Any], headers: dict[str, str]) -> int:
        questions = [
            {"id": id_, "type": "yes_no", "question": question["instructions"]}
            for id_, question in body["questions"].items()
        ]
        asked = {"model": "default", "input": body["state"], "questions": questions}
        return (await self._usage("/v1/decisions", asked, headers))["prompt_tokens"]

    async def _usage(self, path: str, body: object, headers: dict[str, str]) -> dict[str, int]:
        async with self._session.post(path, json=body, headers=headers) as response:
            if not response.ok:
                reason = REASONS.get(response.status, f"HTTP {response.status}")
                raise ScorerError(
                    reason, "", retry_after_s=float(response.headers.get("Retry-After", 0))
                )
            return dict((await response.json())["usage"])


async def soak(arguments: argparse.Namespace, data_dir: str) -> tuple[dict[str, Outcome], bool]:
    """Return each request's outcome, and whether memory stayed flat."""
    port, grpc_port, metrics_port = free_port(), free_port(), free_port()
    target, url = f"127.0.0.1:{grpc_port}", f"http://127.0.0.1:{port}"
    # A small cache fills during the warm-up.
    own = {"data_dir": data_dir, "cache_bytes": 2**26, "metrics_port": metrics_port}
    serve = ["serve", "--no-rest", "--model", arguments.model, "--grpc-port", str(grpc_port)]
    memory: dict[str, list[int]] = {}
    with scorer_server(
        ["bridge", "--upstream", target], {"port": port}, f"{url}/metrics"
    ) as bridge:
        async with (
            aiohttp.ClientSession(url) as session,
            contextlib.aclosing(Channel(target, 140)) as upstream,
        ):
            load, numbers, clients = Load(session, upstream), iter(range(arguments.requests)), None
            for life in (1, 2):
                with contextlib.ExitStack() as stack:  # Leaving it kills the scorer with -9.
                    starting = scorer_server(serve, own, f"http://127.0.0.1:{metrics_port}/metrics")
                    scorer = await asyncio.to_thread(stack.enter_context, starting)
                    clients = clients or asyncio.gather(
                        *(load.client(numbers) for _ in range(arguments.clients))
                    )
                    while not clients.done() and len(load.outcomes) < arguments.requests * life / 2:
                        for name, pid in ((f"scorer {life}", scorer), ("bridge", bridge)):
                            memory.setdefault(name, []).append(
                                psutil.Process(pid).memory_info().rss
                            )
                        await asyncio.sleep(0.5)
            assert clients is not None
            await clients
    growths = [_growth(name, samples) for name, samples in memory.items()]
    return load.outcomes, max(growths) <= MOST_GROWTH


def _growth(name: str, samples: list[int]) -> float:
    """From the second quarter of a process's life to the last."""
    quarter = max(len(samples) // 4, 1)
    warm, last = (
        statistics.median(part) for part in (samples[quarter : 2 * quarter], samples[-quarter:])
    )
    print(f"{name}: {warm / 2**20:.0f} MiB after warm-up, {last / 2**20:.0f} MiB at the end")
    return last / warm


def audit(store: Store, outcomes: dict[str, Outcome]) -> dict[str, bool]:
    with store.for_command() as connection:
        charged = CREDIT - (find_key(connection, "soak").credit or 0)
        rows = connection.execute(charges.select().where(charges.c.settled)).all()
    settled = {row.request_id: row.tokens for row in rows}
    answered = {id_: o.tokens for id_, o in outcomes.items() if o.name == "answered"}
    unseen = Counter(outcomes[id_].name for id_ in settled.keys() - answered.keys())
    print(dict(Counter(outcome.name for outcome in outcomes.values())))
    print(f"charged {charged}, settled {sum(settled.values())}, received {sum(answered.values())}")
    print(f"settled just as the caller left or the scorer died: {dict(unseen)}")
    return {
        "answered or cleanly refused": {o.name for o in outcomes.values()} <= CLEAN,
        "charged equals settled": charged == sum(settled.values()),
        "once for each request": len(rows) == len(settled),
        "each answer charged at its usage": answered.items() <= settled.items(),
        "no refusal charged": unseen.keys() <= {"cancelled", "UNAVAILABLE"},
    }


def main(arguments: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SCORER_DATABASE_URL"] = (
            f"sqlite:///{folder}/store.sqlite"  # Never a real store.
        )
        store = Store(Settings())
        store.migrate()
        with store.for_command() as connection:
            add_key(connection, "soak", KEY, credit=CREDIT)
        outcomes, flat = asyncio.run(soak(arguments, folder))
        checks = audit(store, outcomes) | {"memory flat": flat}
    for name, passed in checks.items():
        print("ok    " if passed else "FAILED", name)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    main(parser.parse_args())
