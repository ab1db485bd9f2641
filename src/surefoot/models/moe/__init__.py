"""Runs a mixture of experts' layers, and records and replays their routing."""
