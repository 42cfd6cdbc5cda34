"""Model providers. Internal: import from `natter`."""
