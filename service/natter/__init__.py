"""Durable LLM agents for many people, on NATS."""
