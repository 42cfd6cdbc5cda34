"""The tool-call loop and the types it speaks in. Internal: import from `natter`."""
