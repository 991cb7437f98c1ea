"""What is written: each workload's tables, its seeded writes, and the check of its result."""
