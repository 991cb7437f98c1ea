"""The service: reads the queue, cuts batches, and scales the workers that commit them."""
