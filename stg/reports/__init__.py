"""Analyses of any trace, real or synthetic, and their views as text and HTML."""
