"""The checks of `pgsluice doctor`."""
