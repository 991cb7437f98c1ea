"""What a message is: all that a producer and the service must agree on. No I/O.

The service may import this package, `pgsluice.queues` and `pgsluice.errors`, and nothing else of the library.
"""
