"""Kernels for the CPU, which Numba compiles on first use and PyTorch's own threads run."""
