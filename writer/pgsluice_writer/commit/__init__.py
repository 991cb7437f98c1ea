"""Runs a batch on a worker's connection, and commits it. Start with `attempt`."""
