"""The folder that ASTRA-sim runs."""
