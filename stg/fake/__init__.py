"""Runs PyTorch code on fake tensors, under a fake process group, and records its ops."""
