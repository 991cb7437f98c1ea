"""Presets, the configuration as a file, and its history."""
