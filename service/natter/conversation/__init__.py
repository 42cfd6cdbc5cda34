"""One sender's agent: queues, commands and replies around the loop. Internal."""
