"""Forward and backward passes over micro-batches, and optimizer steps."""
