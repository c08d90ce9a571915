"""A call's log line and metrics. Neither holds anything from the request but its id."""

import datetime
import json
import logging
import math
import time
from collections.abc import Callable
from functools import cache, partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from scorer_service.fits.fit import Method
from scorer_service.rpc.classifier_metrics import ClassifierMetrics
from scorer_service.service.call import Call

logger = logging.getLogger(__name__)
request_log = logging.getLogger("scorer_requests")

LOW_LABEL_MASS = 0.5
WARN_EVERY_S = 60
SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 140)
SIZES = tuple(2**power for power in range(15))


class Telemetry:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry
        counter = partial(Counter, namespace="scorer", registry=registry)
        seconds = partial(Histogram, namespace="scorer", registry=registry, buckets=SECONDS)
        size = partial(seconds, buckets=SIZES)
        requests = counter("requests", "gRPC calls, by outcome.", ["method", "status"])
        self._requests = cache(requests.labels)
        self._duration = seconds("request_seconds", "Time to answer an Evaluate call.")
        self._queue = seconds("queue_seconds", "Time in the engine, waiting for the device.")
        self._compute = seconds("compute_seconds", "Time in forward passes, shared or not.")
        self._batch_tokens = size("batch_tokens", "Tokens in a forward pass.")
        self._batch_requests = size("batch_requests", "Requests in a forward pass.")
        self._requested = counter("tokens_requested", "The usage of answered requests.")
        self._computed = counter("tokens_computed", "Tokens that ran through the model.")
        self._cached = counter("tokens_cached", "Tokens that were found in the prefix cache.")
        self._hits = counter("cache_hits", "Requests whose state or fitted question was cached.")
        self._answers = counter("answers", "Questions answered.")
        self._low_mass = counter("low_label_mass", f"Answers with mass under {LOW_LABEL_MASS}.")
        self._rejected_stamps = counter("rejected_stamps", "Calls stamped with another secret.")
        self._classifiers = ClassifierMetrics(registry)
        self._warned_at = -math.inf

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(name, meaning, namespace="scorer", registry=self._registry).set_function(read)

    def report(self, method: str, call: Call, status: str, seconds: float) -> None:
        self._requests(method, status).inc()
        if not method.startswith("Evaluate"):
            return
        if call.stamp_rejected:
            self._report_rejected_stamp()
        trace = call.trace
        self._computed.inc(trace.computed_tokens)
        self._cached.inc(trace.cached_tokens)
        self._hits.inc(trace.cache_hit)
        for batch in trace.batches_led:
            self._batch_tokens.observe(batch.tokens)
            self._batch_requests.observe(batch.requests)
        if status == "OK":
            self._duration.observe(seconds)
            self._queue.observe(trace.queue_s)
            self._compute.observe(trace.compute_s)
            self._requested.inc(call.input_tokens)
            self._answers.inc(call.questions)
            for item, answer in call.answers:
                by_head = item.fit and item.fit.correction.method is Method.HEAD
                if not by_head and answer.label_mass < LOW_LABEL_MASS:
                    self._low_mass.inc()
                self._classifiers.report(item, answer, trace.request_id)
        if not request_log.isEnabledFor(logging.INFO):
            return
        line = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "request_id": trace.request_id,
            "status": status,
            "key": call.key_name,
            "questions": call.questions,
            "input_tokens": call.input_tokens,
            "computed_tokens": trace.computed_tokens,
            "cached_tokens": trace.cached_tokens,
            "queue_ms": round(trace.queue_s * 1000, 1),
            "compute_ms": round(trace.compute_s * 1000, 1),
            "total_ms": round(seconds * 1000, 1),
        }
        request_log.info(json.dumps(line))

    def _report_rejected_stamp(self) -> None:
        self._rejected_stamps.inc()
        if time.monotonic() - self._warned_at > WARN_EVERY_S:
            self._warned_at = time.monotonic()
            logger.warning(
                "rejected a call's x-scorer-call stamp: SCORER_PROXY_SECRET is not set here, or "
                "is not the proxy's. A call that the proxy retries can be charged twice"
            )
