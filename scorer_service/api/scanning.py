"""Whether a caller's states are scanned, and in parts of what size."""

from dataclasses import dataclass
from numbers import Integral

from scorer_service.errors import SetupError
from scorer_service.intake.limits import MAX_PART_TOKENS, MIN_PART_TOKENS


@dataclass(frozen=True)
class Scanning:
    """Its fields are those of a request. It is checked once, rather than refused for each row."""

    scan: bool = False
    part_tokens: int | None = None

    def __post_init__(self) -> None:
        tokens: object = self.part_tokens
        if tokens is None:
            return
        if not self.scan:
            raise SetupError("part_tokens (--part-tokens) needs scan=True (--scan)")
        if (
            not isinstance(tokens, Integral)
            or not MIN_PART_TOKENS <= int(tokens) <= MAX_PART_TOKENS
        ):
            raise SetupError(
                f"part_tokens (--part-tokens) is a whole number from {MIN_PART_TOKENS} to "
                f"{MAX_PART_TOKENS}, not {tokens!r}"
            )

    def refuse_agreement(self) -> None:
        if self.scan:
            raise SetupError(
                "scan and agreement cannot be used together, as a student reads each text whole "
                "and gives no span. To scan faster, fit a classifier and scan with that"
            )
