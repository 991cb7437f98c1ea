"""Finds the names in a text of SQL. It is no parser, and nothing that it finds permits anything. No I/O."""
