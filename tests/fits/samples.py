"""Small fits for tests to vary."""

import numpy as np

from scorer_service.fits.fit import Basis, Correction, Fit, Method
from scorer_service.fits.folder import Folder
from scorer_service.judging.questions import Kind, Option, Question

BASIS = Basis("model", "weights", None, "template", 1)


def leaning(odds=9, name="team", names=("z", "a"), inputs=("plain",), basis=BASIS, **more):
    """On even scores it gives its first option these odds."""
    question = Question(Kind.CHOICE, "Which team?", tuple(Option(n, f"Is {n}") for n in names))
    correction = Correction(Method.TEMPERATURE_AND_BIAS, 2, np.log([odds**2, 1.0]))
    return Fit(name, Kind.CHOICE, question, inputs, correction, basis, **more)


def for_type(temperature=3):
    correction = Correction(Method.TYPE_TEMPERATURE, temperature)
    return Fit("choice", Kind.CHOICE, None, ("plain",), correction, BASIS)


def store(path, *fits, live=True):
    with Folder.editing(path) as folder:
        return [folder.add(fit, live) for fit in fits]
