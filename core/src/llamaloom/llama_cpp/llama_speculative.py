"""Drafters can be named. Speculative decoding is not supported yet, and `Llama` says so."""

from dataclasses import dataclass


class LlamaDraftModel:
    """The base of drafters."""


@dataclass
class LlamaPromptLookupDecoding(LlamaDraftModel):
    max_ngram_size: int = 2
    num_pred_tokens: int = 10
