"""The fits that are served at one moment, and how a question finds its own."""

from collections.abc import Iterable, Iterator

from scorer_service.fits.fit import Fit
from scorer_service.judging.ordering import canonical, loosely, outline
from scorer_service.judging.questions import Question


class Fits:
    """It never changes, so a request that holds one sees no version come or go."""

    def __init__(self, live: Iterable[Fit] = (), others: Iterable[Fit] = ()) -> None:
        """Of several for one question, one that is named after its id answers, else the first."""
        self._live = list(live)
        self.by_kind = {fit.kind: fit for fit in self._live if not fit.question}
        asked = [(fit.question, fit) for fit in self._live if fit.question]
        self.live = {fit.name: fit for _, fit in asked}
        self.versions = {str(fit): fit for fit in [*others, *self.live.values()]}
        asked.sort(key=lambda pair: pair[1].name != pair[1].question_id)
        asked.reverse()  # In a dict the last one wins.
        self._exact = {canonical(question): fit for question, fit in asked}
        self._loose = {loosely(question): fit for question, fit in asked}
        self._by_id: dict[str, list[tuple[Question, Fit]]] = {}
        for question, fit in asked:
            for id_ in {fit.name, fit.question_id or fit.name}:
                self._by_id.setdefault(id_, []).append((question, fit))

    def __iter__(self) -> Iterator[Fit]:
        return iter(self._live)

    def named(self, name: str) -> Fit | None:
        """NAME is the live version, and NAME@VERSION is that one."""
        return self.versions.get(name) or self.live.get(name)

    def answering(self, question: Question | str) -> Fit | None:
        """The classifier of this name, or the one for this question."""
        return self.named(question) if isinstance(question, str) else self.matching(question)

    def matching(self, question: Question) -> Fit | None:
        if not self.live:
            return None
        return self._exact.get(canonical(question)) or self._loose.get(loosely(question))

    def nearly_matching(self, question: Question, question_id: str) -> Fit | None:
        """One with this id and these options' names, for a question that matches none."""
        found = reversed(self._by_id.get(question_id, []))
        return next((fit for asked, fit in found if _names(asked) == _names(question)), None)


def _names(question: Question) -> object:
    kind, names = outline(question)
    return kind, sorted(map(str.casefold, names))
