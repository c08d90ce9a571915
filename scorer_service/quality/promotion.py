"""Which classifier a new fit is a version of, and whether it should go live."""

import re
from collections.abc import Sequence
from dataclasses import replace

from scipy.stats import fisher_exact

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Fit
from scorer_service.fits.folder import free_name
from scorer_service.fits.lookup import Fits
from scorer_service.judging.ordering import outline, places_in
from scorer_service.judging.questions import Question
from scorer_service.judging.reading import State
from scorer_service.quality.comparison import compare
from scorer_service.quality.examples import Example
from scorer_service.quality.fitting import MIN_ROWS, Fitted
from scorer_service.quality.observing import answer
from scorer_service.quality.thresholds import Outcome
from scorer_service.service.evaluator import Evaluator

SIGNIFICANCE = 0.05


def names_for(firsts: Sequence[Example], fits: Fits, given: str | None) -> dict[Question, str]:
    """For one example of each question. Questions that share an id get a suffix."""
    if given is not None:
        if len(firsts) != 1:
            raise SetupError(f"--name needs data with one question to fit; this has {len(firsts)}")
        if not given.strip() or re.search(r"@\d+$", given):
            raise SetupError("--name cannot be blank, or end in @ and a number")
        return {firsts[0].question: given}
    names: dict[Question, str] = {}
    for example in firsts:  # A question that was fitted before keeps the name that it got.
        known = fits.matching(example.question)
        if known and known.question_id == example.name and known.name not in names.values():
            names[example.question] = known.name
    for _, id_, _, question, *_ in (first for first in firsts if first.question not in names):
        name = free_name(id_, {*names.values(), *fits.live}) if id_ in names.values() else id_
        live = fits.live.get(name)
        if live and live.question and outline(live.question) != outline(question):
            raise SetupError(
                f"the classifier {name!r} has other options than this question. Pass --name {name} "
                "to make this its next version, or another --name for a new classifier"
            )
        names[question] = name
    return names


async def why_held_back(evaluator: Evaluator, new: Fitted, live: Fit) -> str | None:
    """Words that complete "because", if the new version is clearly worse than the live one."""
    asked = live.question
    if not asked or not new.fit.question or outline(asked) != outline(new.fit.question):
        return None
    if not new.after:
        return f"it was made without labels, unlike {live}" if live.figures else None
    seen, unseen = list[Outcome](), list[Outcome]()
    for outcome in new.held_out:
        was_trained_on = live.was_made_from(State(outcome.example.state), asked)
        (seen if was_trained_on else unseen).append(outcome)

    as_live = [outcome.example._replace(question=asked) for outcome in unseen]
    places = places_in(asked, new.fit.question)
    answers = await answer(replace(evaluator, fits=Fits([live])), as_live)
    right = [given.best == places[e.label] for e, given in zip(as_live, answers, strict=True)]
    paired = compare([outcome.correct for outcome in unseen], right)
    if paired.p_value < SIGNIFICANCE:
        counts = f"{sum(o.correct for o in unseen)} right and {live} has {sum(right)}"
        worse = paired.only_second_right > paired.only_first_right
        return f"of {len(unseen)} rows that neither saw, it has {counts}" if worse else None

    # Rows that the live one was made from cannot test it, but its own held-out figure can stand
    # in. New rows are often harder, so they count only if the new version merely guesses.
    comparable = seen if new.after.better_than_guessing else list(new.held_out)
    if live.figures and len(comparable) >= MIN_ROWS:
        ours, theirs = (
            sum(o.correct for o in comparable),
            round(live.figures.accuracy * live.figures.rows),
        )
        table = [[ours, len(comparable) - ours], [theirs, live.figures.rows - theirs]]
        if fisher_exact(table, alternative="less").pvalue < SIGNIFICANCE / 2:
            accuracies = (
                f"{ours / len(comparable):.2f}, and that of {live} is {live.figures.accuracy:.2f}"
            )
            return f"its held-out accuracy is {accuracies}"
    return None
