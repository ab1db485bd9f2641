"""Owns what a run stores, and its formats: the folder, settings, metrics, samples, scores and checkpoints."""
