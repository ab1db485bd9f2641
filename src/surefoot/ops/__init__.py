"""Tensor operations and their kernels: attention, the chunked head, sampling, norms and recurrences."""
