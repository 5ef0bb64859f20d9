"""From a GGUF file to logits: the scheduler's plan, the weights, and running graphs."""
