"""Writes and reads a run's folder, and reports on it: console output, trackers, HTML and comparisons."""
