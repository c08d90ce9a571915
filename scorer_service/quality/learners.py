"""The corrections that can be learned. Each takes inputs [rows, ...] and labels [rows]."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import StandardScaler

from scorer_service.fits.fit import Correction, Method
from scorer_service.judging.readouts.base import Floats

Labels = NDArray[np.int64]
Learner = Callable[[Floats, Labels, int], Correction]

LOG_TEMPERATURE_RANGE = (-5.0, 5.0)
# A weak prior on each bias, in logits, which keeps a rare option possible.
BIAS_PRIOR_SD = 3.0
# Times the number of features, as that is the scale of standardised rows' dot products.
RIDGE_PENALTIES = np.logspace(-3, 1.5, 10)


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


def learn_head(hidden: Floats, labels: Labels, options: int) -> Correction:
    """Ridge regression, calibrated on its leave-one-out predictions, which cost it nothing."""
    scaler = StandardScaler().fit(hidden)
    penalties = RIDGE_PENALTIES * hidden.shape[1]
    ridge = RidgeCV(penalties, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge.fit(scaler.transform(hidden), np.eye(options)[labels])
    left_out = ridge.cv_results_[:, :, np.abs(penalties - ridge.alpha_).argmin()]
    weights = ridge.coef_ / scaler.scale_
    bias = ridge.intercept_ - weights @ scaler.mean_
    return Correction(Method.HEAD, best_temperature([(left_out, labels)]), bias, weights)


def best_temperature(groups: Sequence[tuple[Floats, Labels]]) -> float:
    """Each group has its own number of options."""
    rows = sum(len(labels) for _, labels in groups)
    targets = [(scores, _targets(labels, scores.shape[1], rows)) for scores, labels in groups]

    def loss(log_temperature: float) -> float:
        scale = np.exp(-log_temperature)
        return -float(sum((t * log_softmax(scores * scale, axis=1)).sum() for scores, t in targets))

    return float(np.exp(minimize_scalar(loss, bounds=LOG_TEMPERATURE_RANGE, method="bounded").x))


def _targets(labels: Labels, options: int, rows: int = 0) -> Floats:
    """Smoothed by one row's worth, so that a sample without mistakes does not teach certainty."""
    doubt = 1 / ((rows or len(labels)) + 2)
    targets: Floats = np.eye(options)[labels] * (1 - doubt) + doubt / options
    return targets
