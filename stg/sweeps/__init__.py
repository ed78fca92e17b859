"""Sweep files, the journal that lets a sweep resume, and the results."""
