"""A server whose GPU cannot recover ends, so that whatever runs it can start another."""

import asyncio
import contextlib
import re

import httpx
import pytest
import torch

from scorer_service.access.gate import Gate
from scorer_service.cli import serve
from scorer_service.errors import SetupError
from scorer_service.settings import Settings
from tests.bodies import TICKET
from tests.servers import KEY, ScriptedEngine, altered, bearer


@pytest.mark.parametrize("lasting", [True, False])
def test_only_a_cuda_error_that_cannot_clear_ends_the_server(model, monkeypatch, capsys, lasting):
    engine, asked = ScriptedEngine(), []

    def synchronize(index):
        asked.append(index)
        if lasting:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda index: index)  # Card 1 is in use.
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(serve, "stop_signal", lambda: stop)
    monkeypatch.setattr(serve.gc, "freeze", lambda: None)
    stop, settings = asyncio.Event(), Settings(port=0, grpc_port=0)

    async def main():
        server = asyncio.create_task(
            serve._serve(settings, altered(model, engine=engine), Gate(KEY), KEY, with_rest=True)
        )
        while not (found := re.search(r"JSON on (\S+)", capsys.readouterr().out)):
            await asyncio.sleep(0.02)
        engine.broken = True
        engine.fail_with(RuntimeError())
        async with httpx.AsyncClient(base_url=found[1], headers=bearer(KEY)) as http:
            assert (await http.post("/v1/systemone", json=TICKET)).status_code == 500
        if not lasting:
            while len(asked) < 2:  # It has stayed to probe again.
                await asyncio.sleep(0.02)
            stop.set()
        await server

    with pytest.raises(SetupError, match="new process") if lasting else contextlib.nullcontext():
        asyncio.run(asyncio.wait_for(main(), 30))
    assert set(asked) == {1}
