"""Traces, whatever made them, and their Chakra files. Nothing here knows the model."""
