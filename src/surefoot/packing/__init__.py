"""Turns groups into micro-batches: which worker runs what, and how its tokens are laid out."""
