"""The coordinator's decisions. Nothing here does I/O or reads a clock, so a simulation can drive all of it."""
