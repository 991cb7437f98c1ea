"""What `pgsluice status` and the metrics know of an installation."""
