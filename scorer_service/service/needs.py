"""Whether questions need the language model, which is known before anything is loaded."""

from collections.abc import Iterable

from scorer_service.fits.registry import Registry
from scorer_service.judging.questions import Question
from scorer_service.settings import Settings


class Needs:
    """Safe to use from many threads. It follows the folder of fits, so it reads files."""

    def __init__(self, settings: Settings, fitting: bool = False) -> None:
        self._registry = None
        # With vLLM there are no weights to spare, and with no model there is no choice.
        if settings.fits and settings.engine != "vllm" and settings.has_language_model:
            self._registry = Registry(settings.fits, lambda _: None, lambda _: False, fitting)

    @property
    def always(self) -> bool:
        """Whether no live classifier does without it."""
        return not self._registry or all(fit.reads_language_model for fit in self._registry.fits)

    def language_model(self, questions: Iterable[Question | str]) -> bool:
        """A string names a classifier. It takes no language model to refuse an unknown one."""
        if not self._registry:
            return True
        self._registry.refresh()
        fits = self._registry.fits
        found = [(question, fits.answering(question)) for question in questions]
        return any(
            fit.reads_language_model if fit else isinstance(question, Question) or self.always
            for question, fit in found
        )
