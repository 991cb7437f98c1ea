"""Applies batches of writes to PostgreSQL, with the result of running each alone."""
