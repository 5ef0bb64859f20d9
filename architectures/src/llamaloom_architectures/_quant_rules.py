"""The exceptions that llama-quantize makes for single families."""

from typing import ClassVar

from llamaloom.hookspecs import QuantRules

_SMALL_MIXES = "Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M IQ3_XXS IQ3_XS IQ3_S IQ3_M IQ4_NL IQ4_XS"


class Falcon(QuantRules):
    rules: ClassVar = {
        "output": [("*", "", "Q8_0")],
        "merge": [("Q3_K_L", "", "Q4_K"), (_SMALL_MIXES, "", "bulk")],
        "down": [
            ("Q3_K_M", "unfavoured", "bulk"),
            ("Q3_K_L", "", "Q4_K"),
            ("Q4_K_M", "earliest", "Q6_K"),
            ("Q4_K_M", "favoured", "Q5_K"),
            ("Q4_K_S", "", "bulk"),
        ],
    }


class Glm5Next(QuantRules):
    pinned: ClassVar = {
        "hc_|indexer_compressor": "F32",
        r"indexer\.|ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b)": "F16",
        "attn_q_[ab]|eh_proj": "Q8_0",
    }


class EightyLayers(QuantRules):
    """The families whose 70B model is known by its depth alone."""

    @classmethod
    def is_70b(cls, *, layers: int, heads: int, kv_heads: int) -> bool:
        return layers == 80


class Llama(QuantRules):
    @classmethod
    def is_70b(cls, *, layers: int, heads: int, kv_heads: int) -> bool:
        return layers == 80 and heads != kv_heads  # Llama 1's 65B is as deep.
