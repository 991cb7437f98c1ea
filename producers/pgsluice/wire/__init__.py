"""What a message is: all that a producer and the service must agree on. No I/O."""
