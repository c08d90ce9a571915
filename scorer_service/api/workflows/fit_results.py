"""What `fit` returns."""

from dataclasses import dataclass

from scorer_service.quality.metrics import Metrics
from scorer_service.quality.report import findings


@dataclass(frozen=True, repr=False)
class FitResult:
    name: str  # The classifier's.
    version: int | None  # None for the temperature of a whole type.
    why_not_live: str | None
    method: str
    before: Metrics | None  # On held-out rows. None without labels.
    after: Metrics | None
    notes: list[str]

    @property
    def live(self) -> bool:
        return self.why_not_live is None

    @property
    def accuracy(self) -> float | None:
        return self.after.accuracy if self.after else None

    @property
    def title(self) -> str:
        return f"{self.name}@{self.version}" if self.version else self.name

    def __repr__(self) -> str:
        heading, found = f"{self.title}: {self.method}", []
        if self.before and self.after:
            heading += f", accuracy {self.after.accuracy:.3f} on {self.after.rows} held-out rows"
            heading += f" (unfitted: {self.before.accuracy:.3f})"
            found = findings(self.after)
        return "\n  ".join([heading, *found, *self.notes])


class FitResults(dict[str, FitResult]):
    """By question id. Different questions with one id get a suffix, as in "team-2"."""

    notes: list[str]  # About the rows and the folder.

    @property
    def all_notes(self) -> list[str]:
        return [*self.notes, *(note for result in self.values() for note in result.notes)]

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self.values()), *self.notes])
