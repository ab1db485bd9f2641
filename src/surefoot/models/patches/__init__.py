"""Reaches into transformers' modules to plug in our attention, fused operations, scans and image inputs."""
