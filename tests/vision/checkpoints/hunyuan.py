from tests.vision.checkpoints._parts import TEXT, VISION, Family, tiny_tokenizer
from tests.vision.checkpoints.qwen import LIMITS, chatml, rope

_START, _END, _PAD = (
    f"<\uff5chy_place\u2581holder\u2581no\u2581{n}\uff5c>" for n in (100, 101, 102)
)


def _hunyuan(transformers, folder):
    roles = {"image_start_token": _START, "image_end_token": _END, "image_token": _PAD}
    tokenizer = tiny_tokenizer(transformers, folder, [], end="<|im_end|>", **roles)
    text = rope([4] * 4, rope_type="dynamic", rope_theta=10.0, alpha=2.0, factor=1.0)
    config = transformers.HunYuanVLConfig(
        text_config=TEXT | text | {"eos_token_id": tokenizer.eos_token_id},
        vision_config=VISION | {"max_image_size": 24, "patch_size": 4},
        im_start_id=tokenizer.image_start_token_id,
        image_token_id=tokenizer.image_token_id,
        im_end_id=tokenizer.image_end_token_id,
    )
    least, most = LIMITS.values()
    images = transformers.HunYuanVLImageProcessorPil(
        size={"shortest_edge": least, "longest_edge": most}, patch_size=4
    )
    images.min_pixels, images.max_pixels = least, most  # As published, for llama.cpp's converter.
    return config, transformers.HunYuanVLProcessor(images, tokenizer, chatml(_START + _PAD + _END))


def _turn_pairs_together(model):
    """transformers gives the two values of a pair different axes, which is no rotation."""
    import torch

    rotary = model.model.language_model.rotary_emb

    def by_pairs(values):
        parts = values.split(rotary.mrope_section, dim=-1)
        return torch.cat([part[axis] for axis, part in enumerate(parts)] * 2, dim=-1)

    rotary.recomposition_frequencies = by_pairs


FAMILIES = {"hunyuanvl": Family(_hunyuan, pad=_PAD, spatial=True, correct=_turn_pairs_together)}
