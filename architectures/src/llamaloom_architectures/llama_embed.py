"""Llama-Embed-Nemotron: EuroBERT's mathematics, with Llama's order of RoPE's pairs."""

from . import eurobert


class Model(eurobert.Model):
    interleaved = True
    hf_classes = ("LlamaBidirectionalModel",)
