"""Simulates a step on H100s: the real scheduler and planners decide the passes, and a formula gives their times."""
