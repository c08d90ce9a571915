"""What `fit` returns."""

from dataclasses import dataclass

from scorer_service.quality import report
from scorer_service.quality.metrics import Metrics


@dataclass(frozen=True, repr=False)
class FitResult:
    name: str  # The classifier's.
    version: int | None  # None for the temperature of a whole type.
    why_not_live: str | None
    method: str
    before: Metrics | None  # On held-out rows. None unless people labelled them all.
    _held_out: Metrics | None
    notes: list[str]
    people_labelled: int  # How many of its rows.
    model_labelled: int

    @property
    def live(self) -> bool:
        return self.why_not_live is None

    @property
    def after(self) -> Metrics | None:
        """Metrics speak of accuracy, which the model's own labels cannot measure."""
        return None if self.model_labelled else self._held_out

    @property
    def accuracy(self) -> float | None:
        return self.after.accuracy if self.after else None

    @property
    def agreement(self) -> float | None:
        """With held-out labels, if any are the model's."""
        return self._held_out.accuracy if self._held_out and self.model_labelled else None

    @property
    def figures(self) -> dict[str, str]:
        return report.figures(self._held_out, bool(self.model_labelled)) if self._held_out else {}

    @property
    def findings(self) -> list[str]:
        return report.findings(self._held_out, bool(self.model_labelled)) if self._held_out else []

    @property
    def title(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    def __repr__(self) -> str:
        heading = f"{self.title}: {self.method}"
        if held_out := self._held_out:
            figure = "agreement" if self.model_labelled else "accuracy"
            heading += f", {figure} {held_out.accuracy:.3f} on {held_out.rows} held-out rows"
        if self.before:
            heading += f" (unfitted: {self.before.accuracy:.3f})"
        return "\n  ".join([heading, *self.findings, *self.notes])


class FitResults(dict[str, FitResult]):
    """By question id. Different questions with one id get a suffix, as in "team-2"."""

    notes: list[str]  # About the rows and the folder.

    @property
    def all_notes(self) -> list[str]:
        return [*self.notes, *(note for result in self.values() for note in result.notes)]

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self.values()), *self.notes])
