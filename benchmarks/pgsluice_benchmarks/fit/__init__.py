"""Judges whether the queue inside the database meets a stated SLO, or whether it takes Redis."""
