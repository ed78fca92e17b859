"""Runs a trace on numbers, to show that its sharding computes what the unsharded model does."""
