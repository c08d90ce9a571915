"""Metrics in words and figures, for the terminal and for the HTML report."""

from importlib.resources import files

import jinja2
from pydantic import BaseModel

from scorer_service.fits.fit import Fit
from scorer_service.quality.comparison import Comparison
from scorer_service.quality.metrics import Metrics, Routing, Side

HTML_MARK = '<meta name="generator" content="scorer eval">'
ON_AGREEMENT = (
    "Where the model labelled rows, the figures and the threshold measure agreement with its "
    "labels, which may be wrong. scorer eval on people's labels measures accuracy."
)

MEANINGS = {
    "accuracy": "The share of rows whose likeliest option is the label.",
    "majority-class rate": "The accuracy of always giving the commonest label.",
    "NLL and Brier": "How far the probabilities are from the labels. Lower is better.",
    "calibration error": "The gap between how sure the answers are and how often they are right.",
    "score MAE": "The mean distance of a score from its label, in levels.",
    "rank correlation": "From -1 to 1: whether higher scores go with higher labels.",
    "label mass": "How much of the model's probability fell on the options at all.",
    "precision": "Of the rows that were answered with an option, the share that has that label.",
    "recall": "Of the rows that have a label, the share that was answered with it.",
}


class Rival(BaseModel):
    """What the answers were compared with."""

    name: str
    questions: dict[str, Metrics]
    comparisons: dict[str, Comparison]


class Report(BaseModel):
    model: str
    data: str = ""
    classifiers: list[str] = []  # Those that answered, as NAME@VERSION.
    questions: dict[str, Metrics]
    against: Rival | None = None
    left_out_as_training_rows: int
    notes: list[str]


def option_rows(metrics: Metrics) -> list[list[str]]:
    def share(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}"

    return [[o.option, str(o.rows), share(o.precision), share(o.recall)] for o in metrics.options]


def verdict(comparison: Comparison, rival: str) -> str:
    ours, theirs = comparison.only_first_right, comparison.only_second_right
    outcome = f"{rival} is {'worse' if ours > theirs else 'better'}"
    return (
        f"On the same {comparison.rows} rows, {rival} has {theirs} right that were wrong, and "
        f"{ours} wrong that were right. "
        + (outcome if comparison.p_value < 0.05 else "That difference could be chance")
        + f" (paired test, p = {comparison.p_value:.3f})."
    )


def origin(fit: Fit) -> str:
    """Of a version with model-labelled rows."""
    return (
        f"{fit} was made from {fit.model_labelled} rows that {fit.basis.model} labelled, and "
        f"{fit.people_labelled or 'none'} that people did."
    )


def figures(metrics: Metrics, taught: bool = False) -> dict[str, str]:
    """With `taught`, some labels are the model's, and matching them does not mean being right."""
    matches = "agreement" if taught else "accuracy"
    low, high = metrics.accuracy_interval
    of_scale = {}
    if metrics.score_mae is not None:
        of_scale["score MAE"] = f"{metrics.score_mae:.3f}"
        ranks = metrics.rank_correlation
        of_scale["rank correlation"] = "-" if ranks is None else f"{ranks:.3f}"
    if metrics.within:
        of_scale[f"{matches} within {metrics.within}"] = f"{metrics.accuracy_within:.3f}"
    return {
        "rows": str(metrics.rows),
        f"{matches} (95% interval)": f"{metrics.accuracy:.3f} ({low:.2f} to {high:.2f})",
        "majority-class rate": f"{metrics.majority_rate:.3f}",
        "NLL": f"{metrics.nll:.3f}",
        "Brier": f"{metrics.brier:.3f}",
        "calibration error": f"{metrics.calibration_error:.3f}",
        **of_scale,
        "label mass": f"{metrics.label_mass:.3f}",
    }


def findings(metrics: Metrics, taught: bool = False) -> list[str]:
    sentences, who = [], "the student" if taught else "the model"
    within = f" within {metrics.within} of the label" if metrics.within else ""
    wanted = f"{metrics.wanted_precision * 100:g}% {'agreement' if taught else 'precision'}{within}"
    if metrics.too_few_rows:
        aim = (
            "recommend a threshold"
            if metrics.better_than_guessing
            else "tell whether it beats guessing the commonest label, or to recommend a threshold"
        )
        right = round(metrics.accuracy_within * metrics.rows)
        got = (
            f"The student agreed on {right} of {metrics.rows}{within}"
            if taught
            else f"The model got {right} of {metrics.rows}{within or ' right'}"
        )
        sentences.append(f"{got}. These are too few rows to {aim}.")
    elif not metrics.better_than_guessing:
        sentences.append(
            f"On these rows {who} is no better than guessing the commonest label, "
            "so no threshold is recommended."
        )
    elif metrics.sides:
        sentences += [_about_side(s, wanted, metrics.wanted_recall, taught) for s in metrics.sides]
        if metrics.caught_or_flagged is not None:
            yeses = "the rows labelled yes" if taught else "true yeses"
            sentences.append(f"{metrics.caught_or_flagged:.0%} of {yeses} were caught or flagged.")
    elif routing := metrics.routing:
        low, high = routing.precision_interval
        sentences.append(
            f"For {wanted}, act where {_condition(routing)}. "
            f"That covers {routing.coverage:.0%} of rows, of which {routing.precision:.0%} "
            f"({low:.0%} to {high:.0%}) {'agreed' if taught else 'were right'}."
        )
    else:
        sentences.append(f"No confidence threshold is sure to give {wanted} on new rows.")
    if metrics.rows_needed:
        sentences.append(
            f"About {metrics.rows_needed} labels in all would do, if the rest are answered as well."
        )
    elif metrics.too_few_rows:
        sentences.append("Teach it with more rows." if taught else "Label more rows.")
    if metrics.confusions:
        listed = (f"{c.expected} taken for {c.answered} ({c.rows})" for c in metrics.confusions)
        sentences.append(f"Commonest confusions: {'; '.join(listed)}.")
    return sentences


def _about_side(side: Side, wanted: str, recall: float | None, taught: bool) -> str:
    wanted += f" and {recall * 100:g}% recall" if recall and side.answer == "no" else ""
    if side.threshold is None:
        return f"Every {side.answer} needs review: no threshold is sure to give {wanted}."
    sign, words = (1, "least") if side.answer == "yes" else (-1, "most")
    share = "an agreement" if taught else "a precision"
    return (
        f"For {wanted}, act on a {side.answer} where confidence is at least {side.threshold:.3f} "
        f"(yes is at {words} {(1 + sign * side.threshold) / 2:.4f}). Those {side.rows} rows had "
        f"{share} of {side.precision or 0:.0%} and a recall of {side.recall or 0:.0%}."
    )


def _condition(routing: Routing) -> str:
    """As a probability too, as the Decisions format comes with no confidence."""
    condition, highest = f"confidence is at least {routing.threshold:.3f}", routing.probability
    if highest is None:
        return condition
    return f"{condition} (the highest probability at least {highest:.4f})"


def to_html(report: Report) -> str:
    source = files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True).from_string(source)
    helpers = {f.__name__: f for f in (figures, findings, option_rows, verdict)}
    return template.render(report=report, mark=HTML_MARK, meanings=MEANINGS, **helpers).lstrip()
