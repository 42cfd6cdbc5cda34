"""The gateway's Prometheus metrics. No label holds anything that a user chose."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_BUCKETS = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60)


class GatewayMetrics:
    def __init__(self, streams: Callable[[], int], is_ready: Callable[[], bool]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "natter_gateway_requests", "Responses that began.", ["route", "method", "status"], registry=registry
        )
        self.response_seconds = Histogram(
            "natter_gateway_response_seconds",
            "From a request to its response's status.",
            ["route"],
            buckets=_BUCKETS,
            registry=registry,
        )
        self.slow_clients = Counter(
            "natter_gateway_slow_clients", "Connections dropped for sending or reading too slowly.", registry=registry
        )
        Gauge("natter_gateway_streams", "Open streams and requests that wait.", registry=registry).set_function(streams)
        Gauge("natter_gateway_ready", "1 while /readyz answers 200.", registry=registry).set_function(is_ready)
