"""The service's side of the Redis queue."""
