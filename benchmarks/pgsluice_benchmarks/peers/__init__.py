"""Other tools that move a Redis stream into PostgreSQL. They run from a virtual environment of their own."""
