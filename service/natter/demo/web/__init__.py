"""The browser chat. Internal."""
