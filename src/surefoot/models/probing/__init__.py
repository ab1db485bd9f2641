"""Finds out which fast forms a backbone can use, by comparing each with transformers' own."""
