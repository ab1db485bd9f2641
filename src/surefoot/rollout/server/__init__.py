"""An OpenAI-compatible server on the engine, used both to train agents and by `surefoot serve`."""
