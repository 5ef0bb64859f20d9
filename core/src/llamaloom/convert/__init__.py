"""Writing GGUF: Hugging Face checkpoints converted, and models quantized, without torch."""
