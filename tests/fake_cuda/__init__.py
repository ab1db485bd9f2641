"""Runs the GPU's code without one, on tensors that have a shape, a precision and a CUDA device, but no values."""
