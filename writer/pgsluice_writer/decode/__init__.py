"""Turns the bytes of messages into rows. No I/O."""
