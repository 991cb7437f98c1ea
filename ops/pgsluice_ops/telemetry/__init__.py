"""The running service's logs, metrics and probes."""
