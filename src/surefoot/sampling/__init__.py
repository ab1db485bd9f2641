"""The engines that generate completions, behind one interface: native, transformers and vLLM."""
