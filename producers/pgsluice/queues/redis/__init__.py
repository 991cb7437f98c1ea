"""The producer's side of the Redis queue."""
