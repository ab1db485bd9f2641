"""Code that runs inside vLLM's own processes, to start its server and sync weights into it."""
