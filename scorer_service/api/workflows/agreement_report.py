"""Who answered how many rows of a run with `agreement`, and how well the student agrees."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from scorer_service.errors import SetupError


def check_agreement(agreement: object) -> None:
    if agreement is not None and not (isinstance(agreement, float) and 0 < agreement < 1):
        raise SetupError(
            f"agreement is a share above 0 and below 1, such as 0.95, not {agreement!r}"
        )


@dataclass(frozen=True)
class QuestionShares:
    """Agreement is an estimate, from the `checked_rows` that the student never saw."""

    student_rows: int = 0
    why_no_student: str | None = None
    checked_rows: int = 0
    agreement: float = 1.0  # Over all rows.
    # Among the rows that the model would give to each option. One that it never gave is left out.
    options: dict[str, float] = field(default_factory=dict)
    rows_asked_before: int = 0  # Of the model, to teach and check the student.


@dataclass(frozen=True)
class AgreementReport:
    promised: float
    rows: int
    questions: dict[str, QuestionShares]

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def lines(self) -> Iterator[str]:
        for id_, shares in self.questions.items():
            if not shares.student_rows:
                yield f"{id_}: the model answered every row, as {shares.why_no_student}."
                continue
            share = shares.student_rows / self.rows
            yield (
                f"{id_}: the student answered {shares.student_rows} rows ({share:.0%}) and the "
                f"model {self.rows - shares.student_rows} ({1 - share:.0%}). About "
                f"{shares.agreement:.1%} of all rows have the model's answer, judging by "
                f"{shares.checked_rows} random ones; you asked for {self.promised * 100:g}%."
            )
            options = ", ".join(f"{name} {value:.0%}" for name, value in shares.options.items())
            yield f"  Agreement by the model's answer: {options}."

    def plain(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        questions = {id_: QuestionShares(**shares) for id_, shares in plain["questions"].items()}
        return cls(plain["promised"], plain["rows"], questions)
