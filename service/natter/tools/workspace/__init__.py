"""`read`, `write`, `edit` and `bash`, on a folder for each sender."""
