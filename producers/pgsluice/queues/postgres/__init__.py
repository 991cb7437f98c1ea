"""The producer's side of the queue inside the database."""
