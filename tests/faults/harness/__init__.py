"""Sends numbered writes through pgsluice while breaking things, then accounts for every one.

`python -m faults.harness --help`, with `tests` on PYTHONPATH, describes the long mode.
"""
