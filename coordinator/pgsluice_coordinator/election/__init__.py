"""Chooses the one process that leads, and cleans up after those that led before."""
