"""XVERSE, which is Llama by another name."""

from . import llama


class Model(llama.Model):
    hf_classes = ("XverseForCausalLM",)
