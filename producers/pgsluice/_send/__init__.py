"""How a producer's writes reach the queue. Private to the library."""
