"""The metrics of several processes, read as those of one."""

from prometheus_client.parser import text_string_to_metric_families

from resay.core.telemetry.metrics import Metrics
from resay.gateway.processes import merged


def values(exposition):
    families = text_string_to_metric_families(exposition.decode())
    return {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}


def test_amounts_add_up_and_of_two_views_the_worse_one_shows():
    well, ill = Metrics(), Metrics()
    for metrics, up in ((well, 1), (ill, 0)):
        metrics.cache_up.set(up)
        metrics.cache_problem.labels("down").set(1 - up)
        metrics.budget.labels('R&D "é"\n').set(50)
        metrics.budget_left.labels("lab").set(20 + up)
        metrics.held_bytes.labels("answers").set(100)
        metrics.hit_seconds.observe(0.002)
    ill.errors.labels("expired").inc(3)
    found = values(merged([well.exposition(), ill.exposition()]))
    assert found.keys() == values(ill.exposition()).keys()
    assert found["resay_cache_up",] == 0
    assert found["resay_cache_problem", "down"] == 1
    assert found["resay_budget_dollars", 'R&D "é"\n'] == 50
    assert found["resay_budget_left_dollars", "lab"] == 20
    assert found["resay_held_bytes", "answers"] == 200
    assert found["resay_hit_duration_seconds_bucket", "0.0025"] == 2
    assert found["resay_errors_total", "expired"] == 3
    assert (
        found["resay_errors_created", "expired"]
        == values(ill.exposition())["resay_errors_created", "expired"]
    )
