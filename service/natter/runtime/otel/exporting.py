"""Sets up OpenTelemetry's SDK from its `OTEL_*` variables."""

import logging
import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from natter.agent.errors import ConfigError
from natter.version import __version__


def build_provider() -> TracerProvider:
    exporter = _choice(("otlp", "none"), "OTEL_TRACES_EXPORTER")
    _choice(("http/protobuf",), "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
    logging.getLogger("opentelemetry.util.re").addFilter(_without_the_header)
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it would quote senders' `tracestate`
    resource = Resource.create({"service.name": "natter", "service.version": __version__})
    try:
        # The SDK's own clean-up at exit would wait half a minute for a collector that is down.
        provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        if exporter == "otlp":
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except ValueError as error:
        raise ConfigError(f"tracing.enabled: an OTEL_* variable is wrong: {error}") from None
    return provider


def _choice(supported: tuple[str, ...], *variables: str) -> str:
    """The value of the first variable that is set, or else the first that is supported."""
    for variable in variables:
        if value := os.environ.get(variable, "").strip().lower():
            if value not in supported:
                raise ConfigError(f"tracing.enabled: {variable} must be {' or '.join(supported)}")
            return value
    return supported[0]


def _without_the_header(record: logging.LogRecord) -> bool:
    """The SDK quotes a header that it cannot parse, and with it the collector's key."""
    record.msg, record.args = "a header in OTEL_EXPORTER_OTLP_HEADERS is not a URL-encoded name=value", ()
    return True
