"""The wine-shop example. Internal."""
