"""Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5 and Qwen4-Exp."""

from functools import partial

from tests.vision.checkpoints._parts import (
    TEXT,
    WIDTH,
    Family,
    content,
    tiny_tokenizer,
    without_videos,
)

SPECIAL = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
LIMITS = {"image_min_pixels": 4 * 64, "image_max_pixels": 48 * 64}


def chatml(image):
    return (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        + content(image)
        + "{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )


def _make(kind, processor, text, vision, transformers, folder):
    tokenizer = tiny_tokenizer(transformers, folder, SPECIAL, end="<|im_end|>")
    start, pad, end, video = tokenizer.convert_tokens_to_ids(SPECIAL)
    config = getattr(transformers, f"{kind}Config")(
        text_config=TEXT | text | {"eos_token_id": tokenizer.eos_token_id},
        vision_config={"depth": 4, "num_heads": 2, "patch_size": 4} | vision,
        vision_start_token_id=start,
        image_token_id=pad,
        vision_end_token_id=end,
        video_token_id=video,
    )
    least, most = LIMITS.values()
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": least, "longest_edge": most}, patch_size=4
    )
    processor = getattr(transformers, f"{processor}Processor")
    return config, without_videos(processor, images, tokenizer, chatml("".join(SPECIAL[:3])))


def _family(*recipe, depth=1, **unwritten):
    make, keys = partial(_make, *recipe), LIMITS | unwritten
    return Family(make, pad="<|image_pad|>", depth=depth, spatial=True, unwritten=keys)


def rope(sections, **settings):
    usual = {"rope_type": "default", "rope_theta": 100.0}  # So slow pairs turn within an image too.
    return {"rope_parameters": usual | {"mrope_section": sections} | settings}


# fmt: off
_VISION = {"hidden_size": 64, "intermediate_size": 96, "out_hidden_size": WIDTH}
_WINDOWS = _VISION | {"window_size": 24, "fullatt_block_indexes": [1, 3]}
_LEARNED = _VISION | {"num_position_embeddings": 36}
_HYBRID = rope([3, 3, 2], partial_rotary_factor=0.5) | {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}
_EXPERTS = {
    "num_experts": 4, "num_experts_per_tok": 4,  # All, so that rounding chooses none.
    "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32,
}
_STREAMS = {
    "output_gate_type": "sigmoid", "hc_lowrank": 32, "ple_layer_ids": [1], "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200, "split_ngram_parts": 1, "indexer_n_heads": 16,
    "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
FAMILIES = {
    "qwen2vl": _family(
        "Qwen2VL", "Qwen2VL", rope([4, 6, 6]), {"embed_dim": 64, "hidden_size": WIDTH}
    ),
    "qwen25vl": _family("Qwen2_5_VL", "Qwen2_5_VL", rope([4, 6, 6]), _WINDOWS, window_size=24),
    "qwen3vl": _family(
        "Qwen3VL", "Qwen3VL", rope([6, 5, 5], mrope_interleaved=True),
        _LEARNED | {"deepstack_visual_indexes": [0, 2]}, depth=3,
    ),
    "qwen35": _family("Qwen3_5", "Qwen3VL", _HYBRID, _LEARNED),
    "qwen35moe": _family("Qwen3_5Moe", "Qwen3VL", _HYBRID | _EXPERTS, _LEARNED),
    "qwen4exp": _family("Qwen4Exp", "Qwen3VL", _HYBRID | _EXPERTS | _STREAMS, _LEARNED),
}
# fmt: on
