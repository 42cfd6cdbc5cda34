"""Other protocols in front of natter's own. Internal."""
