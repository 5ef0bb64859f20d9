"""ggml for the rest of core. This is the only package that touches cffi."""
