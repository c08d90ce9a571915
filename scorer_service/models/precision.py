"""When `SCORER_DTYPE=auto` means int8, and the sentences on which that is judged."""

import logging
import math
from collections.abc import Collection, Sequence

import torch

from scorer_service.engine.contract import Prompt
from scorer_service.errors import ScorerError
from scorer_service.fits.fit import Basis
from scorer_service.judging.questions import Kind, Option, Question
from scorer_service.judging.reading import Readout, State
from scorer_service.judging.wording import NO, YES
from scorer_service.models.int8_kernel import has_int8_hardware
from scorer_service.models.speed_up import LARGE_MODEL_WEIGHTS
from scorer_service.settings import Settings

logger = logging.getLogger(__name__)

# Of an answer's largest change in probability, averaged over the samples.
MOST_DRIFT = 0.025
# Each is open to doubt: an answer that is nearly certain would hide any drift.
STATES = [
    "It arrived on time, though the box had seen better days.",
    "Could someone look at my last invoice when they have a moment?",
    "Not the worst hotel we have stayed in, and the pool was open.",
    "Seit dem Update dauert die Anmeldung etwas länger als früher.",
    "The council will vote on the new stadium's budget in March.",
    "No sé si quiero devolverlo o cambiarlo por otra talla.",
    "Well, that went exactly as I expected.",
    "I might cancel, unless the price stays at 12.99 next year.",
]
QUESTIONS = [
    Question(Kind.YES_NO, "Is the writer unhappy?", (Option(YES, ""), Option(NO, ""))),
    Question(
        Kind.CHOICE, "What is it?", tuple(Option(n, "") for n in ("news", "opinion", "request"))
    ),
]


def most_drift(
    settings: Settings,
    device: torch.device,
    parameters: int | None,
    fitted: Sequence[Basis],
    layer_types: Collection[str] = (),
) -> float:
    """The drift up to which int8 is used: 0 for never. `parameters` is None if it is quantised."""
    if settings.dtype == "int8":
        if not has_int8_hardware():
            logger.warning("this CPU has neither VNNI nor AMX, so int8 is slower than auto")
        return math.inf
    if settings.dtype != "auto" or device.type != "cpu" or settings.engine == "reference":
        return 0
    if not has_int8_hardware():
        reason = "this CPU has neither VNNI nor AMX"
    elif any(basis.precision != "int8" for basis in fitted):
        reason = f"fits in {settings.fits} were made in more bits"
    elif fitted:
        return math.inf
    elif not parameters or parameters <= LARGE_MODEL_WEIGHTS:
        reason = "it gains little on a model that is quantised, or has under a billion weights"
    elif set(layer_types) - {"attention", "full_attention", "sliding_attention"}:
        reason = "a recurrent model would have to compute the first token of a prompt in 8 bits"
    else:
        return MOST_DRIFT
    logger.info("not using int8, because %s", reason)
    return 0


def sample_prompts(readout: Readout) -> list[Prompt]:
    prompts = []
    for state in map(State, STATES):
        for question in QUESTIONS:
            try:
                prompts.append(readout.read(question, state).views[0].prompt)
            except ScorerError:  # A prompt file may refuse a type of question.
                continue
    return prompts
