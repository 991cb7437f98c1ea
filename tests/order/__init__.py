"""Checks the order of writes against serial execution, with no server. `test_search.py` says how."""
