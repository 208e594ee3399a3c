"""Exports what is known of each endpoint. It is read at each scrape."""

from collections.abc import Mapping
from typing import get_args

from resay.core.telemetry.metrics import Metrics
from resay.engine.limits.admission import Throttle
from resay.engine.limits.views import EndpointProblem, EndpointView


def export_endpoints(metrics: Metrics, throttles: Mapping[str, Throttle]) -> None:
    metrics.learned_limit.clear()  # so that a model that is forgotten leaves no series
    for provider, throttle in throttles.items():
        views = throttle.views()
        held = [({*view.paused_models, *view.models_left_out}, view.problem) for view in views]
        waits = [models for models, problem in held if models or not problem]
        one_model_waits = bool(waits and set.intersection(*waits))
        metrics.paused.labels(provider).set(throttle.outlook.paused or one_model_waits)
        for view in views:
            _export(metrics, view)


def _export(metrics: Metrics, view: EndpointView) -> None:
    at = (view.provider, view.endpoint)
    metrics.endpoint_up.labels(*at).set(view.problem is None)
    for cause in get_args(EndpointProblem):
        metrics.endpoint_problem.labels(*at, cause).set(view.problem == cause)
    for each in view.limits:
        metrics.learned_limit.labels(*at, each.model, each.kind, each.source).set(each.per_minute)
