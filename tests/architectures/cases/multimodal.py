"""The language models of vision models."""

from . import Case, rope


def seeing(**settings):
    """Qwen3-VL's two halves."""
    text = {"vocab_size": 320, "hidden_size": 128, "intermediate_size": 96, "head_dim": 32}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    vision = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 1}
    vision |= {"out_hidden_size": 128, "deepstack_visual_indexes": [0], "patch_size": 4}
    text |= rope("default", mrope_section=[6, 5, 5], mrope_interleaved=True)
    return {"text_config": text | settings, "vision_config": vision}


CASES = {
    "qwen3vl": Case("qwen3vl", "qwen3_vl", seeing(), "Qwen3VLForConditionalGeneration"),
    "qwen3vlmoe": Case(
        "qwen3vlmoe",
        "qwen3_vl_moe",
        seeing(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32),
        "Qwen3VLMoeForConditionalGeneration",
        transposed=".experts.",
    ),
}
