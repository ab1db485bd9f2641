"""Reports on a run: console output, trackers, HTML and comparisons."""
