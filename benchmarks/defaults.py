"""Rows a second with default settings, beside another checkout: python -m benchmarks.defaults -h"""

import argparse
import asyncio
import contextlib
import itertools
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.processes import free_port, scorer_server
from benchmarks.timing import median_seconds, report
from scorer_service.access.key_file import new_key

KEY = new_key()
TICKET = Path(__file__).parents[1] / "examples/ticket.json"


def start(stack: contextlib.ExitStack, name: str, checkout: str | None) -> str:
    url, started = f"http://127.0.0.1:{(port := free_port())}", time.monotonic()
    data_dir = stack.enter_context(tempfile.TemporaryDirectory())
    settings = {"api_key": KEY, "data_dir": data_dir, "port": port}
    pid = stack.enter_context(
        scorer_server(["serve", "--grpc-port", "0"], settings, f"{url}/health", checkout)
    )
    status = Path(f"/proc/{pid}/status").read_text().split()
    peak_gib = int(status[status.index("VmHWM:") + 1]) / 2**20
    print(
        f"{name} serves after {time.monotonic() - started:.1f} s, with {peak_gib:.2f} GiB at most"
    )
    return f"{url}/v1/systemone"


async def ask(session: aiohttp.ClientSession, url: str, rows: list[dict[str, Any]]) -> None:
    async def one(row: dict[str, Any]) -> None:
        body = {"model": "default", "state": row["state"], "questions": row["questions"]}
        async with session.post(url, json=body, raise_for_status=True) as response:
            await response.read()

    await asyncio.gather(*map(one, rows))


async def main(arguments: argparse.Namespace) -> None:
    tasks = {p.stem: map(json.loads, p.read_bytes().splitlines()) for p in arguments.files}
    ticket = json.loads(TICKET.read_bytes())
    new_tickets = (ticket | {"state": f"{n}. {ticket['state']}"} for n in itertools.count(100))
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {KEY}"}) as session:
        with contextlib.ExitStack() as stack:
            checkouts = {"ours": None, "other": arguments.against}
            runners = {n: partial(ask, session, start(stack, n, c)) for n, c in checkouts.items()}
            for name, rows in [*tasks.items(), ("ticket", new_tickets)]:
                count = (
                    arguments.rows // len(ticket["questions"])
                    if name == "ticket"
                    else arguments.rows
                )
                first = [next(rows)]
                for runner in runners.values():  # It caches the questions.
                    await runner(first)
                draw = partial(lambda rows, n: list(itertools.islice(rows, n)), rows, count)
                seconds = await median_seconds(
                    runners, draw, dict.fromkeys(runners, arguments.rounds)
                )
                report(f"{count} {name} ", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="labelled JSON Lines")
    parser.add_argument("--against", metavar="DIR", required=True)
    parser.add_argument("--rows", type=int, default=20, help="sent at once")
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))
