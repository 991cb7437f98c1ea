"""One contract for both queues: the same tests, against the producer's `Link` and the service's `Source`."""
