"""What the writer needs to know of users' tables, and how it finds out."""
