"""The leader's decisions. Nothing here does I/O or reads a clock, so all of it is tested without servers."""
