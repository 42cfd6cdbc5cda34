"""The Synadia Agent Protocol for NATS 0.3. While it is off, only its settings are imported."""
