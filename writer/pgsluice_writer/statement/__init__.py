"""What the writes of one shape do to their table. No I/O."""
