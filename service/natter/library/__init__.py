"""The agent as a library, with no NATS. Internal: import from `natter`."""
