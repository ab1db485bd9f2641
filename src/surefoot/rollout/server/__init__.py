"""An OpenAI-compatible server on the engine. Agents are trained through it, and `surefoot serve` is it."""
