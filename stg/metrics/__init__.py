"""Figures of single kernels and links: from a job, from Nsight Compute and nccl-tests, and fitted to a topology."""
