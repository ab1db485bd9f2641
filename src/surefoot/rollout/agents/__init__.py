"""Trains the user's own program through the OpenAI-compatible server. Its processes import this, so it stays light."""
