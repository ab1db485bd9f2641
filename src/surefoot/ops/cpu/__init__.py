"""Kernels for the CPU, which Numba compiles on first use and PyTorch's own threads run.

Each has a plain twin, which the probe falls back on. Their machine code is cached by a digest of this folder, their
arguments' types and the processor. In int8 a weight has a scale for each output, an input for each 64 numbers, and the
cache for each head of each token.
"""
