"""Turns a row, in any of the shapes that data sets have, into a conversation with its replies."""
