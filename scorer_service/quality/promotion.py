"""Which classifier a new fit is a version of, and whether it should go live."""

from collections.abc import Sequence
from dataclasses import replace

from scipy.stats import fisher_exact

from scorer_service.errors import SetupError
from scorer_service.fits.fit import Fit, Method
from scorer_service.fits.folder import Folder, free_name, pinned, unpinned
from scorer_service.fits.lookup import Fits
from scorer_service.judging.ordering import bare, outline, places_in
from scorer_service.judging.questions import Kind, Question
from scorer_service.judging.reading import State
from scorer_service.quality.comparison import compare
from scorer_service.quality.examples import Example, option_names
from scorer_service.quality.fitting import MIN_ROWS, Fitted
from scorer_service.quality.observing import answer
from scorer_service.quality.thresholds import Outcome
from scorer_service.service.evaluator import Evaluator

SIGNIFICANCE = 0.05


def names_for(firsts: Sequence[Example], folder: Folder, given: str | None) -> dict[Question, str]:
    """For one example of each question. Questions that share an id get a suffix."""
    if given is not None:
        if len(firsts) != 1:
            raise SetupError(f"--name needs data with one question to fit; this has {len(firsts)}")
        return {firsts[0].question: given}
    current = Fits(
        folder.version(name, classifier.live or max(classifier.files))
        for name, classifier in folder.classifiers.items()
        if classifier.files
    )
    names: dict[Question, str] = {}
    for example in firsts:
        if (known := _fitted_before(example, current)) and known.name not in names.values():
            names[example.question] = known.name
    for first in (first for first in firsts if first.question not in names):
        name = unpinned(first.name)
        if name in names.values():
            name = free_name(name, {*names.values(), *folder.classifiers})
        known = current.live.get(name)
        if known and known.question and outline(known.question) != outline(first.question):
            raise SetupError(
                f"the classifier {name!r} has other options than this question. Pass --name {name} "
                "to make this its next version, or another --name for a new classifier"
            )
        names[first.question] = name
    return names


def _fitted_before(example: Example, current: Fits) -> Fit | None:
    """Such a question keeps its name. In recordings of a pinned version, its id is "team@1"."""
    named = current.live.get(parts[0]) if (parts := pinned(example.name)) else None
    if named and Fits([named]).matching(example.question):
        return named
    known = current.matching(example.question)
    return known if known and known.question_id == example.name else None


def why_too_few_labels(new: Fit, live: Fit | None) -> str | None:
    """Words that complete "because". It takes no model to tell."""
    if live and new.model_labelled and live.people_labelled > new.people_labelled:
        counts = f"{live.people_labelled} of people's labels, and this one from"
        return f"{live} was made from {counts} {new.people_labelled or 'none'}"
    has, had = _labelled(new), _labelled(live) if live else {}
    if len(has) == 1:
        return f"all of its rows are labelled {next(iter(has.values()))}"
    shared = _options(new).keys() & had.keys()
    if not (lacking := [name for key, name in had.items() if key in shared and key not in has]):
        return None
    if not has:
        return f"it was made without labels, unlike {live}"
    return f"no row is labelled {', '.join(lacking)[:300]}, and {live} had such rows"


def _options(fit: Fit) -> dict[object, str]:
    """By a key that the same option has in another version."""
    names = option_names(fit.question) if fit.question else []
    if fit.kind is Kind.CHOICE:
        loose: dict[object, str] = {bare(name): name for name in names}
        return loose if len(loose) == len(names) else {name: name for name in names}
    return {(fit.kind, len(names), place): name for place, name in enumerate(names)}


def _labelled(fit: Fit) -> dict[object, str]:
    """A version that did not record them is taken to have had labels for every option."""
    if fit.labelled is None:
        return {} if fit.correction.method is Method.LEAN else _options(fit)
    return dict(item for place, item in enumerate(_options(fit).items()) if place in fit.labelled)


async def why_worse(evaluator: Evaluator, new: Fitted, live: Fit) -> str | None:
    """Words that complete "because", if the new version is clearly worse than the live one."""
    asked = live.question
    if not (asked and new.after and new.fit.question) or outline(asked) != outline(
        new.fit.question
    ):
        return None
    # The model's labels can judge only between two versions that have no others.
    by_model = all(fit.model_labelled and not fit.people_labelled for fit in (new.fit, live))
    held_out = [o for o in new.held_out if by_model or o.example.taught is None]
    seen, unseen = list[Outcome](), list[Outcome]()
    for outcome in held_out:
        was_trained_on = live.was_made_from(State(outcome.example.state), asked)
        (seen if was_trained_on else unseen).append(outcome)

    as_live = [outcome.example._replace(question=asked) for outcome in unseen]
    places = places_in(asked, new.fit.question)
    answers = await answer(replace(evaluator, fits=Fits([live])), as_live)
    right = [given.best == places[e.label] for e, given in zip(as_live, answers, strict=True)]
    paired = compare([outcome.correct for outcome in unseen], right)
    if paired.p_value < SIGNIFICANCE:
        matched = "that agree with the model" if by_model else "right"
        counts = f"{sum(o.correct for o in unseen)} {matched} and {live} has {sum(right)}"
        worse = paired.only_second_right > paired.only_first_right
        return f"of {len(unseen)} rows that neither saw, it has {counts}" if worse else None

    # Rows that the live one was made from cannot test it, but its own held-out figure can stand
    # in. New rows are often harder, so they count only if the new version merely guesses.
    comparable = seen if new.after.better_than_guessing else held_out
    same_measure = live.basis.model == new.fit.basis.model if by_model else not live.model_labelled
    if live.figures and same_measure and len(comparable) >= MIN_ROWS:
        ours, theirs = (
            sum(o.correct for o in comparable),
            round(live.figures.accuracy * live.figures.rows),
        )
        table = [[ours, len(comparable) - ours], [theirs, live.figures.rows - theirs]]
        if fisher_exact(table, alternative="less").pvalue < SIGNIFICANCE / 2:
            accuracies = (
                f"{ours / len(comparable):.2f}, and that of {live} is {live.figures.accuracy:.2f}"
            )
            return f"its held-out {'agreement' if by_model else 'accuracy'} is {accuracies}"
    return None
