"""What `surefoot export` adds to a saved model: its stored type, its card, a Modelfile, a GGUF and the upload."""
