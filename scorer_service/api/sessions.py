"""Opens the session that questions need: with the language model only if they read it."""

import contextlib
import threading
from collections.abc import Iterable, Iterator

from scorer_service.api.asking import warn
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


@contextlib.contextmanager
def connected(settings: Settings, questions: Asked | None = None) -> Iterator[Session]:
    """To SCORER_TARGET, or else to the models that these questions need."""
    opened = Session(settings) if questions is None else session_for(settings, questions)
    with contextlib.closing(opened) as session:
        session.models()
        yield session


class Sessions:
    """For a caller whose questions are still unknown, and who may fit. Safe for many threads."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self._needs, self._loading = settings, None, threading.Lock()
        self._folder_to_check = None if settings.target else settings.fits
        fitting = settings.has_language_model
        if not settings.target:
            from scorer_service.service.needs import Needs

            if not (needs := Needs(settings, fitting)).always:
                self._needs = needs
        self._first = self.current = Session(settings, not self._needs, fitting)

    @property
    def settled(self) -> bool:
        """Whether the current session is the one for all questions, with nothing to check."""
        registry = self.current.registry
        return not (self._needs or self._folder_to_check or (registry and registry.unserved))

    def for_questions(self, questions: Asked, expects_fits: bool = True) -> Session:
        """It loads the language model on this thread, if they are the first to need it."""
        if self.settled:
            return self.current
        refuse_fork()  # There, a lock may be held for ever.
        if expects_fits:
            folder, self._folder_to_check = self._folder_to_check, None
            if folder and not folder.exists():
                warn([f"there is no folder of fits {folder} yet, so answers are unfitted"])
        asked = list(_read(questions))
        if (needs := self._needs) and needs.language_model(asked):
            self.with_language_model()
        if registry := self.current.registry:
            registry.refuse_unserved(asked)
        return self.current

    def with_language_model(self) -> Session:
        """It loads on this thread, if it is not loaded yet."""
        refuse_fork()
        with self._loading:
            if self._needs:
                self.current, self._needs = Session(self.settings, fitting=True), None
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
