"""Which writes must follow which, and how the others are regrouped. No I/O. Start with `effects`."""
