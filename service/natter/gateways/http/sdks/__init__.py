"""The protocols of frontend SDKs, as translations of a thread's events and history."""
