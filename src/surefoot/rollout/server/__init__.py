"""A server of OpenAI's and Anthropic's APIs on the engine, used both to train agents and by `surefoot serve`."""
