from tests.vision.checkpoints._parts import (
    TEXT,
    WIDTH,
    Family,
    content,
    tiny_tokenizer,
    without_videos,
)


def _qwen3vl(transformers, folder):
    special = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer = tiny_tokenizer(transformers, folder, special, end="<|im_end|>")
    start, pad, end, video = tokenizer.convert_tokens_to_ids(special)
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        + content("".join(special[:3]))
        + "{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    rope = {"rope_type": "default", "rope_theta": 1e4}
    rope |= {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    # fmt: off
    vision = {
        "hidden_size": 64, "intermediate_size": 96, "depth": 4, "num_heads": 2, "patch_size": 4,
        "out_hidden_size": WIDTH, "num_position_embeddings": 36, "deepstack_visual_indexes": [0, 2],
    }
    # fmt: on
    config = transformers.Qwen3VLConfig(
        text_config=TEXT | {"rope_parameters": rope, "eos_token_id": tokenizer.eos_token_id},
        vision_config=vision,
        vision_start_token_id=start,
        image_token_id=pad,
        vision_end_token_id=end,
        video_token_id=video,
    )
    images = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 4 * 64, "longest_edge": 48 * 64},
        patch_size=4,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    return config, without_videos(transformers.Qwen3VLProcessor, images, tokenizer, template)


FAMILIES = {
    "qwen3vl": Family(
        _qwen3vl,
        pad="<|image_pad|>",
        depth=3,
        spatial=True,
        unwritten={"image_min_pixels": 4 * 64, "image_max_pixels": 48 * 64},
    )
}
