"""The tool catalogue, schemas and Python tools. Internal: import from `natter`."""
