"""The `natter` command. Internal."""
