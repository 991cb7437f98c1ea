"""What `queued` does for either ORM, once the ORM has compiled its call."""
