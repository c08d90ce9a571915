"""What can be learned. Inputs are [rows, ...], labels [rows], and targets [rows, options]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax
from sklearn.linear_model import RidgeCV

from scorer_service.fits.fit import Correction, Method, Scope, likeness
from scorer_service.judging.reading import Floats

Labels = NDArray[np.int64]

LOG_TEMPERATURE_RANGE = (-5.0, 5.0)
# A weak prior on each bias, in logits, which keeps a rare option possible.
BIAS_PRIOR_SD = 3.0
# Of a head's weights, on features whose total variance is 1 for each source.
HEAD_PENALTY = 0.15
RIDGE_PENALTIES = np.logspace(-2.5, 1.5, 9)
# The share of training rows that is taken to be out of scope.
OUTLYING_SHARE = 0.025
MOST_SCOPE_ROWS = 4096


def learn_temperature(scores: Floats, labels: Labels, options: int) -> Correction:
    return Correction(Method.TEMPERATURE, best_temperature([(scores, labels)]))


def learn_bias(scores: Floats, labels: Labels, options: int) -> Correction:
    centre, targets = scores.mean(0), _targets(labels, options)
    centred = scores - centre

    def loss(x: Floats) -> tuple[float, Floats]:
        scaled, bias = centred * np.exp(-x[0]), x[1:]
        log_probs = log_softmax(scaled + bias, axis=1)
        errors = np.exp(log_probs) - targets
        value = -(targets * log_probs).sum() + bias @ bias / (2 * BIAS_PRIOR_SD**2)
        return value, np.r_[-(errors * scaled).sum(), errors.sum(0) + bias / BIAS_PRIOR_SD**2]

    bounds = [LOG_TEMPERATURE_RANGE, *[(None, None)] * options]
    x = minimize(loss, np.zeros(1 + options), jac=True, method="L-BFGS-B", bounds=bounds).x
    temperature = float(np.exp(x[0]))
    return Correction(Method.TEMPERATURE_AND_BIAS, temperature, x[1:] * temperature - centre)


def learn_head(
    sources: Sequence[Floats], targets: Floats, weights: Floats | None = None
) -> Correction:
    """Logistic regression. Its temperature is left to held-out rows.

    scikit-learn's takes no probabilities for labels, and drops an option that has no row.
    """
    options, weights = targets.shape[1], np.ones(len(targets)) if weights is None else weights
    features = np.concatenate(sources, 1, dtype=float)
    centre, scale = features.mean(0), np.concatenate([_scale(source) for source in sources])
    x = (features - centre) / scale
    # The weights lie in the span of the rows, which is smaller than the space of hidden states.
    basis = np.linalg.qr(x.T)[0] if len(x) < x.shape[1] else np.eye(x.shape[1])
    x = np.c_[x @ basis, np.ones(len(x))]
    targets = targets * weights[:, None]
    penalties = np.r_[np.full(basis.shape[1], HEAD_PENALTY), BIAS_PRIOR_SD**-2][:, None]

    def loss(flat: Floats) -> tuple[float, Floats]:
        w = flat.reshape(-1, options)
        log_probs = log_softmax(x @ w, axis=1)
        gradient = x.T @ (np.exp(log_probs) * weights[:, None] - targets) + penalties * w
        return -(targets * log_probs).sum() + (penalties * w**2).sum() / 2, gradient.ravel()

    start, stop = np.zeros(x.shape[1] * options), {"ftol": 1e-6}
    w = minimize(loss, start, jac=True, method="L-BFGS-B", options=stop).x.reshape(-1, options)
    head = (basis @ w[:-1]).T / scale
    return Correction(Method.HEAD, 1, w[-1] - head @ centre, head.astype(np.float32))


def learn_ordinal(sources: Sequence[Floats], targets: Floats) -> Correction:
    """Ridge regression of the level. The levels' scores lie on a parabola, so it has one peak."""
    features = np.concatenate(sources, 1, dtype=float)
    scale = np.concatenate([_scale(source) for source in sources])
    ridge = RidgeCV(RIDGE_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge.fit(features / scale, targets @ np.arange(levels := targets.shape[1]))
    # Each row's estimate as if it had been left out, so the spread is that of new rows.
    middle, chosen = (levels - 1) / 2, list(RIDGE_PENALTIES).index(ridge.alpha_)
    estimates, steps = ridge.cv_results_[:, chosen] - middle, np.arange(levels) - middle
    terms = np.stack(np.broadcast_arrays(estimates[:, None] * steps, steps, -(steps**2)), -1)
    targets = _smoothed(targets, len(targets))

    def loss(x: Floats) -> tuple[float, Floats]:
        log_probs = log_softmax(terms @ x, axis=1)
        gradient = np.einsum("rl,rlt->t", np.exp(log_probs) - targets, terms)
        return -(targets * log_probs).sum(), gradient

    bounds = [(0, None), (None, None), (0, None)]
    slope, tilt, bend = minimize(loss, np.zeros(3), jac=True, method="L-BFGS-B", bounds=bounds).x
    bias = steps * (slope * (ridge.intercept_ - middle) + tilt) - bend * steps**2
    weights = np.outer(slope * steps, ridge.coef_ / scale)
    return Correction(Method.ORDINAL, 1, bias, weights.astype(np.float32))


def _scale(source: Floats) -> Floats:
    """A few hidden dimensions are huge and some nearly constant, so each is only partly evened."""
    variances = source.var(0, dtype=float)
    evened = variances + np.median(variances) + 1e-12
    return np.asarray(np.sqrt(evened * max((variances / evened).sum(), 1)))


def learn_lean(scores: Floats, temperature: float) -> Correction:
    """For options that are about equally common: on average none should score above another."""
    return Correction(Method.LEAN, temperature, -scores.mean(0))


def learn_scope(vectors: Floats, descriptions: Floats) -> Scope:
    """Texts like an option's own description are in scope too, even if it has no label."""
    rows = np.random.default_rng(0).permutation(vectors)[:MOST_SCOPE_ROWS]
    kept = np.concatenate([rows, descriptions]).astype(np.float32)
    cosines = rows @ kept.T
    np.fill_diagonal(cosines, -1)
    return Scope(kept, float(np.quantile(likeness(cosines), OUTLYING_SHARE)))


def best_temperature(groups: Sequence[tuple[Floats, Labels]]) -> float:
    """Each group has its own number of options."""
    rows = sum(len(labels) for _, labels in groups)
    targets = [(scores, _targets(labels, scores.shape[1], rows)) for scores, labels in groups]

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return -float(sum((t * log_softmax(scores * scale, axis=1)).sum() for scores, t in targets))

    return float(np.exp(minimize_scalar(loss, bounds=LOG_TEMPERATURE_RANGE, method="bounded").x))


def _targets(labels: Labels, options: int, rows: int = 0) -> Floats:
    return _smoothed(np.eye(options)[labels], rows or len(labels))


def _smoothed(targets: Floats, rows: int) -> Floats:
    """By one row's worth, so that a sample without mistakes does not teach certainty."""
    doubt = 1 / (rows + 2)
    return np.asarray(targets * (1 - doubt) + doubt / targets.shape[1])
