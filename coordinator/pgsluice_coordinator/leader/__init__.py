"""What the leading process runs: it feeds the scheduler, and carries out its decisions."""
