"""The `vllm` engine. Nothing outside this package knows vLLM, and only `plugin/` imports it."""
