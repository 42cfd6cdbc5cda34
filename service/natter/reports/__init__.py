"""What operators read about conversations: usage, flagged threads, timelines and the requests behind replies."""
