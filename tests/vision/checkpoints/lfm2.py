from tests.vision.checkpoints._parts import TEXT, VISION, Family, content, tiny_tokenizer
from tests.vision.checkpoints._pillow import on_pillow

_LIMITS = {"min_image_tokens": 2, "max_image_tokens": 4}


def _lfm2(transformers, folder):
    places = [(row, column) for row in range(1, 11) for column in range(1, 10 // row + 1)]
    special = ["<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>"]
    special += [f"<|img_row_{row}_col_{column}|>" for row, column in places]
    tokenizer = tiny_tokenizer(transformers, folder, special, end="<|im_end|>")
    template = (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        + content("<image>")
        + "{{ '<|im_end|>\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
    )
    text = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    config = transformers.Lfm2VlConfig(
        text_config=TEXT | text,
        # llama.cpp's converter takes the published sizes of patches and positions for granted.
        vision_config=VISION | {"patch_size": 16, "num_patches": 256, "vision_use_head": False},
        projector_hidden_size=96,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    images = on_pillow("lfm2_vl.image_processing_lfm2_vl", "Lfm2VlImageProcessor")(
        tile_size=64, **_LIMITS
    )
    return config, transformers.Lfm2VlProcessor(images, tokenizer, template)


FAMILIES = {"lfm2": Family(_lfm2, unwritten={"image_min_tokens": 2, "image_max_tokens": 4})}
