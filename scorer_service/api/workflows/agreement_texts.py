"""A run's texts and their vectors by row number, in temporary files so that memory stays flat."""

import contextlib
import tempfile
from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from scorer_service.api.session import Session
from scorer_service.errors import ScorerError
from scorer_service.judging.encoder import passes_of, vector_of
from scorer_service.judging.reading import Floats
from scorer_service.rpc.requests import read_state
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

if TYPE_CHECKING:
    from scorer_service.quality.student import Rows
    from scorer_service.service.served_model import ServedModel

# A longer text may be too long for the model, and says too much for one vector.
LONGEST_BYTES = 4000
ENCODED_AT_ONCE = 256


class Texts:
    def __init__(self, files: contextlib.ExitStack, folder: Path | None) -> None:
        self._file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self.lines, self._ends = array("q"), array("q", [0])

    def __len__(self) -> int:
        return len(self.lines)

    def fill(self, requests: Iterable[tuple[int, pb.EvaluateRequest]]) -> None:
        for line, request in requests:
            self.lines.append(line)
            self._ends.append(self._ends[-1] + self._file.write(request.state.SerializeToString()))

    def state(self, row: int) -> pb.Content:
        self._file.seek(self._ends[row])
        return pb.Content.FromString(self._file.read(self._ends[row + 1] - self._ends[row]))


class Vectors:
    """Each text is encoded once, when it is first wanted. One that cannot be read gets zeros."""

    def __init__(
        self,
        files: contextlib.ExitStack,
        folder: Path | None,
        texts: Texts,
        session: Session,
        settings: Settings,
    ) -> None:
        """It loads the encoder, unless the session has it."""
        self._file = files.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
        self._texts, self._encoded = texts, np.zeros(len(texts), bool)
        if not has_encoder(session, settings):
            alone = settings.model_copy(update={"model": "none", "fits": None, "target": None})
            session = files.enter_context(contextlib.closing(Session(alone, language_model=False)))
        self._session = session
        self._size = len(session.run(partial(_encode, ["a"]))[0])

    def of(self, rows: "Rows") -> Floats:
        new = rows[~self._encoded[rows]]
        for start in range(0, len(new), ENCODED_AT_ONCE):
            self._add(new[start : start + ENCODED_AT_ONCE].tolist())
        found = np.zeros((len(rows), self._size), np.float16)
        for vector, row in zip(found, rows.tolist(), strict=True):
            self._file.seek(row * vector.nbytes)
            self._file.readinto(vector.data)
        return found.astype(np.float32)

    def _add(self, rows: list[int]) -> None:
        states = {}
        for row in rows:
            if (content := self._texts.state(row)).ByteSize() <= LONGEST_BYTES:
                with contextlib.suppress(ScorerError):  # The model will give the reason.
                    states[row] = read_state(content)
        vectors = self._session.run(partial(_encode, list(states.values())))
        for row, vector in zip(states, vectors, strict=True):
            self._file.seek(row * self._size * 2)  # Gaps read as zeros.
            self._file.write(vector.astype(np.float16).tobytes())
        self._encoded[rows] = True


def has_encoder(session: Session, settings: Settings) -> bool:
    async def look(served: "ServedModel") -> bool:
        return served.evaluator.readouts.encoder is not None

    return not settings.target and session.run(look)


async def _encode(states: Sequence[str], served: "ServedModel") -> list[Floats]:
    encoder = served.evaluator.readouts.encoder
    assert encoder
    windows = encoder.windows_of_each(states)
    passes = passes_of(window for of_one in windows for window in of_one)
    results = await served.evaluator.run(passes, "student")
    return [
        vector_of(of_one, results) * encoder.can_read(state)
        for state, of_one in zip(states, windows, strict=True)
    ]
