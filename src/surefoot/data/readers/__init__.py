"""Turns a file's bytes into rows."""
