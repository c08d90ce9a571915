import asyncio
import signal

import pytest

from scorer_service.cli.common import stop_signal


class LoopAsOnWindows(asyncio.SelectorEventLoop):
    add_signal_handler = asyncio.AbstractEventLoop.add_signal_handler


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_loop_that_takes_no_signal_handlers(number):
    async def main():
        stop = stop_signal()
        signal.raise_signal(number)
        await asyncio.wait_for(stop.wait(), 5)
        assert signal.getsignal(number) is signal.SIG_DFL

    before = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}
    try:
        with asyncio.Runner(loop_factory=LoopAsOnWindows) as runner:
            runner.run(main())
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
