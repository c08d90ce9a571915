"""A stream's responses on their way out, and the credit owed for those that may never arrive."""

import asyncio
import time
from collections import deque
from collections.abc import Coroutine
from typing import Any

from scorer_service.v1 import scorer_pb2 as pb

# How far a caller's reading may lag, with no charge for what the end of its stream destroys.
UNREAD_FOR_S = 120


class Outbox:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._writing = asyncio.Lock()
        self._recent = deque[tuple[float, int]]()  # When each paid answer left, and its charge.
        self.unsent_tokens = 0

    def add(
        self, reply: pb.EvaluateStreamResponse, charged_tokens: int
    ) -> Coroutine[Any, Any, None]:
        """Returns the coroutine that sends it. The charge is owed even if that never starts."""
        self.unsent_tokens += charged_tokens
        return self._send(reply.SerializeToString(), charged_tokens)

    def recent_tokens(self) -> int:
        """The charge for answers that have left, but may lie unread in the caller's buffers."""
        self._forget_old()
        return sum(tokens for _, tokens in self._recent)

    async def _send(self, payload: bytes, charged_tokens: int) -> None:
        async with self._writing:
            await self._context.write(payload)
        if charged_tokens:
            self.unsent_tokens -= charged_tokens
            self._recent.append((time.monotonic(), charged_tokens))
            self._forget_old()

    def _forget_old(self) -> None:
        while self._recent and self._recent[0][0] < time.monotonic() - UNREAD_FOR_S:
            self._recent.popleft()


def drops_unread_responses(user_agent: str) -> bool:
    """Python's grpc.aio does, once a write meets an ended stream. Our own client reads at once."""
    return "grpc-python-asyncio" in user_agent and "scorer-service" not in user_agent
