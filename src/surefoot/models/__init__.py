"""Loads, adapts, runs and saves transformers models as policy, reference, critic, teacher or reward model."""
