"""The training loop and what surrounds its steps: data sources, evaluation, health checks and checkpoints."""
