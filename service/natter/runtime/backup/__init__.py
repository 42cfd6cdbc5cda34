"""Backup and restore of all that natter keeps in NATS."""
