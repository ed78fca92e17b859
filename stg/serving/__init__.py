"""Inference: forward passes over a KV cache, their times, their trace, and the search for a plan."""
