"""Qwen3.5's text models with experts."""

from . import qwen35


class Model(qwen35.Model):
    hf_classes = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
