"""Keeps a resumed batch from mixing its answers with those for other texts, questions or models."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from scorer_service.api.asking import Questions
from scorer_service.api.scanning import Scanning
from scorer_service.api.session import Session
from scorer_service.api.workflows.batch_progress import SavedProgress
from scorer_service.api.workflows.batch_rows import BatchRows
from scorer_service.errors import SetupError
from scorer_service.v1 import scorer_pb2 as pb

# Progress files hold these words as keys, so they must never change.
TEXTS = "texts (the rows, or --column)"
QUESTIONS = "questions"
FINGERPRINTS = "model weights or settings"
MODEL_NAMES = "model settings"


def require_same_texts(saved: SavedProgress, rows: BatchRows, digest: str) -> None:
    stored = saved.identity(TEXTS)
    if stored is not None and stored != digest and rows.had_digest(stored):
        saved.replace(TEXTS, digest)
    saved.require_same(TEXTS, digest)


def require_same_questions(
    saved: SavedProgress,
    asked: Questions,
    probabilities: bool,
    agreement: float | None,
    scanning: Scanning,
) -> None:
    stored = json.loads(saved.identity(QUESTIONS) or "null")
    before = (
        stored[-1] if isinstance(stored, list) and isinstance(stored[-1], float | dict) else None
    )
    way = vars(scanning) if scanning.scan else agreement
    if saved.count() and before != way:
        flags = f"with {_flags(before)}" if before else f"without {_flags(way).split()[0]}"
        raise SetupError(
            f"{saved.path} holds an unfinished run {flags}. "
            "Run it that way to resume, or delete that file to start again"
        )
    identity: object = [asked, "--probabilities"] if probabilities else asked
    if way:  # As part of the questions, so that older versions refuse to resume it too.
        identity = [identity, way]
    saved.require_same(QUESTIONS, json.dumps(identity))


def _flags(way: object) -> str:
    if not isinstance(way, dict):
        return f"--agreement {way}"
    tokens = way["part_tokens"]
    return f"--scan --part-tokens {tokens}" if tokens else "--scan and no --part-tokens"


def admit_unverified(saved: SavedProgress, allowed: bool) -> list[str]:
    """A note if answers of an unknown model are kept."""
    if not saved.count() or saved.identity(FINGERPRINTS):
        return []
    doubt = (
        f"The {saved.count()} answers in {saved.path} cannot be verified: it does not say "
        "which weights and settings gave them."
    )
    if not allowed:
        raise SetupError(
            f"{doubt} Pass --keep-unverified to go on with them, or choose another --out"
        )
    return [f"{doubt} They are kept."]


@contextlib.contextmanager
def same_model(session: Session, saved: SavedProgress, keep_other: bool) -> Iterator[None]:
    """The served model must be that of the saved answers, and stay so throughout the block."""
    served = session.models().models
    fingerprints = _fingerprints(served)
    if keep_other:
        saved.replace(FINGERPRINTS, fingerprints)
    if not saved.identity(FINGERPRINTS):  # Any saved answers were admitted as unverified.
        _require_same_name(saved, served)
        saved.forget(FINGERPRINTS)
    try:
        saved.require_same(FINGERPRINTS, fingerprints)
    except SetupError as error:
        raise SetupError(f"{error}. To keep its answers even so, pass --keep-other-model") from None
    yield
    if _fingerprints(session.models().models) != fingerprints:
        saved.forget(FINGERPRINTS)
        raise SetupError("the served model changed during the run")


def _require_same_name(saved: SavedProgress, served: Sequence[pb.Model]) -> None:
    """Progress from before fingerprints at least names its model."""
    named = {name for name, *_ in json.loads(saved.identity(MODEL_NAMES) or "[]")}
    if saved.count() and named and named.isdisjoint(model.id for model in served):
        raise SetupError(
            f"{saved.path} holds answers of another model, {min(named)}. "
            "Serve that to resume, or choose another --out"
        )


def _fingerprints(served: Sequence[pb.Model]) -> str:
    """Empty if the server reports none."""
    return " ".join(sorted({model.fingerprint for model in served}))
