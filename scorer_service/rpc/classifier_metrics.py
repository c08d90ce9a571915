"""How each classifier answers, so that drift shows. No name comes from a request."""

import logging
import math
import time
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Histogram

from scorer_service.judging.answers import Answer
from scorer_service.judging.questions import Kind
from scorer_service.service.plan import QuestionPlan

logger = logging.getLogger(__name__)

WARN_EVERY_S = 60
TENTHS = [tenth / 10 for tenth in range(1, 11)]


class ClassifierMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        labels, space = ["classifier", "version"], "scorer_classifier"
        counter = partial(Counter, labelnames=labels, namespace=space, registry=registry)
        answers = counter("answers", "Answers, by option.", labelnames=[*labels, "option"])
        for_review = counter("needs_review", "Answers that need review.")
        outside = counter("out_of_scope", "Answers about a text that is out of scope.")
        self._near_misses = counter("near_misses", "Questions with its options, in other words.")
        confidence = Histogram(
            "confidence", "Of its answers.", labels, space, registry=registry, buckets=TENTHS
        )
        # Finding a series by its labels costs more than counting in it.
        self._answers, self._confidence = cache(answers.labels), cache(confidence.labels)
        self._for_review, self._outside = cache(for_review.labels), cache(outside.labels)
        self._warned_at: dict[str, float] = {}

    def report(self, item: QuestionPlan, answer: Answer, request_id: str) -> None:
        if (fit := item.classifier) and fit.question:
            place = item.places[answer.best]
            option = place if fit.kind is Kind.SCORE else fit.question.options[place].name
            self._answers(fit.name, fit.version, option).inc()
            self._confidence(fit.name, fit.version).observe(answer.confidence)
            self._for_review(fit.name, fit.version).inc(answer.needs_review)
            self._outside(fit.name, fit.version).inc(answer.out_of_scope)
        elif missed := item.near_miss:
            self._near_misses.labels(missed.name, missed.version).inc()
            if time.monotonic() - self._warned_at.get(missed.name, -math.inf) > WARN_EVERY_S:
                self._warned_at[missed.name] = time.monotonic()
                logger.warning(
                    "near miss: request %s has the id and the options of the fit %r in other "
                    "words, so it was answered without that fit. Ask for it by name",
                    request_id,
                    str(missed),
                )
