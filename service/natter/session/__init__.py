"""What is stored of a conversation, and the state folded from it. Internal: import from `natter`."""
