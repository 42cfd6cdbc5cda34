"""`natter eval`: plays conversations against a configuration, and checks what the agent does."""
