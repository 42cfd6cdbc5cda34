"""Metrics, logs, probes and traces."""
