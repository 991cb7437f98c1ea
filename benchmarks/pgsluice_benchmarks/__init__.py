"""Measures pgsluice on this host."""
