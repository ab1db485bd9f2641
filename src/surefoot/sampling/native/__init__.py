"""The native engine: continuous batching over a paged cache, on the trainer's own model code."""
