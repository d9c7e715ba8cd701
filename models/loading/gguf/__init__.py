"""GGUF files: their configuration, tokenizer and tensors."""
