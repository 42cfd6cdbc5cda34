"""The client for frontends. Internal: import from `natter`."""
