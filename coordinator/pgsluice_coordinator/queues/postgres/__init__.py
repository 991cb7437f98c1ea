"""The service's side of the queue inside the database."""
