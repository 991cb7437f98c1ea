"""Which writes must follow which. No I/O."""
