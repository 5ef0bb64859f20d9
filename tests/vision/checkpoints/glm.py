"""GLM-4V, dense and with experts, and GLM-OCR."""

from functools import partial

from tests.vision.checkpoints._parts import TEXT, WIDTH, Family, tiny_tokenizer, without_videos
from tests.vision.checkpoints.qwen import LIMITS, chatml, rope

_SPECIAL = [
    *("<|begin_of_image|>", "<|image|>", "<|end_of_image|>"),
    *("<|begin_of_video|>", "<|video|>", "<|end_of_video|>"),
]
# fmt: off
_VISION = {
    "hidden_size": 64, "intermediate_size": 96, "out_hidden_size": WIDTH, "depth": 3,
    "num_heads": 2, "patch_size": 4, "image_size": 24,
}
# fmt: on


def _make(kind, text, transformers, folder):
    tokenizer = tiny_tokenizer(transformers, folder, _SPECIAL, end="<|im_end|>")
    roles = [f"{of}{part}_token_id" for of in ("image", "video") for part in ("_start", "", "_end")]
    config = getattr(transformers, f"{kind}Config")(
        text_config=TEXT | text | {"eos_token_id": tokenizer.eos_token_id},
        vision_config=_VISION,
        **dict(zip(roles, tokenizer.convert_tokens_to_ids(_SPECIAL), strict=True)),
    )
    least, most = LIMITS.values()
    images = transformers.Glm4vImageProcessorPil(
        size={"shortest_edge": 2 * least, "longest_edge": 2 * most}, patch_size=4
    )
    template = chatml("".join(_SPECIAL[:3]))
    return config, without_videos(transformers.Glm4vProcessor, images, tokenizer, template)


_HALF = rope([2, 3, 3], partial_rotary_factor=0.5)
_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}
FAMILIES = {
    name: Family(partial(_make, kind, text), pad="<|image|>", spatial=True, unwritten=LIMITS)
    for name, kind, text in [
        ("glm4v", "Glm4v", _HALF),
        ("glm4vmoe", "Glm4vMoe", _HALF | _EXPERTS),
        ("glmocr", "GlmOcr", rope([4, 6, 6])),
    ]
}
