"""Tracing with OpenTelemetry, by its GenAI conventions. Needs the extra `otel`. No span holds a message's content."""
