from prometheus_client import CollectorRegistry, Histogram, generate_latest

from proxy.observe.metrics import Metrics
from proxy.observe.record import Record


def test_a_batch_of_durations_counts_as_the_library_would_count_each():
    durations = [0.0, 0.1, 0.125, 0.25, 0.25, 3.0, 1e6]
    metrics, registry = Metrics(), CollectorRegistry()
    records = [Record("", "/", 0, 0) for _ in durations]
    expected = Histogram("seamline_request_seconds", "", buckets=metrics._duration._upper_bounds, registry=registry)
    for record, seconds in zip(records, durations, strict=True):
        record.seconds = seconds
        expected.observe(seconds)
    metrics.observe(records[::-1])
    lines = {line for line in generate_latest(registry).splitlines() if not line.startswith(b"#")}
    assert len(lines) > 10 and lines <= set(metrics.render().splitlines())
