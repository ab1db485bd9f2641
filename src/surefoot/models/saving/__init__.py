"""Writes a model as a folder that other programs read, proves that it is right, and keeps its base."""
