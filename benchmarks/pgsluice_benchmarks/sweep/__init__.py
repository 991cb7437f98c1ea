"""The worker sweep: the rate of updates to a wide table at each size of the pool, and where it levels off."""
