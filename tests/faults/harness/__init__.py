"""Sends numbered writes through pgsluice while breaking things, then accounts for every one.

`make faults` runs the long mode, and `make faults ARGS=--help` lists its options.
"""
