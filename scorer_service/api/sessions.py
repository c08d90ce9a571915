"""Opens the session that questions need: with the language model only if they read it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

from scorer_service.api.session import Session, refuse_fork
from scorer_service.errors import ScorerError
from scorer_service.judging.questions import Question
from scorer_service.settings import Settings
from scorer_service.v1 import scorer_pb2 as pb

Asked = Iterable[pb.Question | Question | str]


def session_for(settings: Settings, questions: Asked) -> Session:
    """For a caller who will ask no others."""
    if settings.target:
        return Session(settings)
    from scorer_service.service.needs import Needs

    return Session(settings, Needs(settings).language_model(_read(questions)))


class Sessions:
    """For a caller whose questions are still unknown. Safe to use from many threads."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._needs, self._loading = settings, None, threading.Lock()
        if not settings.target:
            from scorer_service.service.needs import Needs

            if not (needs := Needs(settings)).always:
                self._needs = needs
        self._first = self.current = Session(settings, language_model=not self._needs)

    @property
    def settled(self) -> bool:
        """Whether the current session is the one for all questions."""
        return not self._needs

    def for_questions(self, questions: Asked) -> Session:
        """It loads the language model on this thread, if they are the first to need it."""
        if needs := self._needs:
            refuse_fork()  # There, a lock may be held for ever.
            if needs.language_model(_read(questions)):
                with self._loading:
                    if self._needs:
                        self.current, self._needs = Session(self._settings), None
                        self._first.rest()  # It stays open, as it may have calls under way.
        return self.current

    def close(self) -> None:
        with self._loading:
            self._needs = None
        with contextlib.closing(self._first):
            self.current.close()


def _read(questions: Asked) -> Iterator[Question | str]:
    from scorer_service.rpc.requests import read_question

    for question in questions:
        with contextlib.suppress(ScorerError):  # Either session refuses it.
            yield read_question(question, "") if isinstance(question, pb.Question) else question
