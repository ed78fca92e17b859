"""Devices, links, and what work costs on them. Nothing here knows the model."""
