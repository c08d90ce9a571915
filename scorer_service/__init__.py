"""Typed questions about a text, answered with probabilities read from a language model."""

import importlib
from typing import TYPE_CHECKING

from scorer_service.errors import (
    AccessDenied,
    DeadlineExceeded,
    InvalidRequest,
    NotFound,
    ScorerError,
    SetupError,
    Unavailable,
)

if TYPE_CHECKING:
    from scorer_service.api.async_scorer import AsyncScorer
    from scorer_service.api.scorer import Scorer

__all__ = [
    "AccessDenied",
    "AsyncScorer",
    "DeadlineExceeded",
    "InvalidRequest",
    "NotFound",
    "Scorer",
    "ScorerError",
    "SetupError",
    "Unavailable",
]


def __getattr__(name: str) -> object:
    """Late, so that importing any other part of the package stays quick."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "async_scorer" if name == "AsyncScorer" else "scorer"
    return getattr(importlib.import_module(f"scorer_service.api.{module}"), name)
