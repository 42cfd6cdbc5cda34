"""The service: configuration, per-sender actors, telemetry, start and stop. Internal."""
