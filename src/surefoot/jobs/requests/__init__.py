"""Turns the settings that a user gave, and those that a run has stored, into the config of a job."""
