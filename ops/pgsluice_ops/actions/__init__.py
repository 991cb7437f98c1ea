"""What an operator can do to queued and failed writes. The service never runs these."""
