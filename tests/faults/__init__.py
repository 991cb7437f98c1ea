"""Faults, failover and hardening, tested from outside on real servers."""
