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


def sectioned(sections, vision, **settings):
    """A model whose M-RoPE has runs of pairs."""
    share = {"partial_rotary_factor": sum(sections) / 16} if sum(sections) < 16 else {}
    text = seeing()["text_config"] | rope("default", mrope_section=sections, **share) | settings
    return {"text_config": text, "vision_config": {"depth": 1, "num_heads": 1} | vision}


SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "image_size": 28}
SIGLIP |= {"num_hidden_layers": 1, "num_attention_heads": 1}
XDROPE = rope("dynamic", rope_theta=1e4, alpha=1000.0, factor=1.0, mrope_section=[4] * 4)
GLM = {"hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 128, "image_size": 28}
GLM_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CASES = {
    "qwen2vl": Case(
        "qwen2vl",
        "qwen2_vl",
        sectioned([4, 6, 6], {"embed_dim": 32, "hidden_size": 128}),
        "Qwen2VLForConditionalGeneration",
    ),
    "paddleocr": Case(
        "paddleocr",
        "paddleocr_vl",
        sectioned([4, 6, 6], {}) | {"vision_config": SIGLIP},
        "PaddleOCRVLForConditionalGeneration",
    ),
    "hunyuan_vl": Case(
        "hunyuan_vl",
        "hunyuan_vl",
        {
            "text_config": seeing()["text_config"] | XDROPE,
            "vision_config": SIGLIP | {"max_image_size": 32},
        },
        "HunYuanVLForConditionalGeneration",
    ),
    "glm4v": Case("glm4", "glm4v", sectioned([2, 3, 3], GLM), "Glm4vForConditionalGeneration"),
    "glm4v moe": Case(
        "glm4moe",
        "glm4v_moe",
        sectioned([2, 3, 3], GLM, **GLM_EXPERTS),
        "Glm4vMoeForConditionalGeneration",
    ),
    "qwen3vl": Case("qwen3vl", "qwen3_vl", seeing(), "Qwen3VLForConditionalGeneration"),
    "qwen3vlmoe": Case(
        "qwen3vlmoe",
        "qwen3_vl_moe",
        seeing(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32),
        "Qwen3VLMoeForConditionalGeneration",
        transposed=".experts.",
    ),
}
