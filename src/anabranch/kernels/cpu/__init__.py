"""Kernels in C, which are compiled for the processor on first use."""
