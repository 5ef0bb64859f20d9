import functools

from tests.vision.checkpoints._parts import (
    TEXT,
    VISION,
    Family,
    content,
    tiny_tokenizer,
    without_videos,
)
from tests.vision.checkpoints._pillow import on_pillow

_TOKENS = 18
_IMAGES = {"patch_size": 4, "pooling_kernel_size": 3}
_TEXT = TEXT | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
_TEXT |= {"global_head_dim": 64, "pad_token_id": 0, "final_logit_softcapping": 30.0}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|turn>' + m.role + '\n' }}"
    + content("<|image|>")
    + "{{ '<turn|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|turn>model\n' }}{% endif %}"
)


def _processor(transformers, folder, kind, image_type):
    """Without those of audio and videos, and with fewer tokens than transformers allows."""
    roles = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    roles |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    tokenizer = tiny_tokenizer(transformers, folder, ["<|turn>"], end="<turn|>", **roles)
    image_type._preprocess.__globals__["_SUPPORTED_SOFT_TOKENS"] += (_TOKENS,)
    images = image_type(max_soft_tokens=_TOKENS, **_IMAGES)
    absent = {"feature_extractor": None, "video_processor": None}
    return without_videos(kind, images, tokenizer, _TEMPLATE, **absent)


def _gemma4(transformers, folder, *, text, vision):
    kinds = transformers.Gemma4Processor, transformers.Gemma4ImageProcessorPil
    processor = _processor(transformers, folder, *kinds)
    heads = {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 64}
    config = transformers.Gemma4Config(
        text_config=_TEXT | text,
        vision_config=VISION | _IMAGES | heads | vision,
        image_token_id=processor.image_token_id,
    )
    return config, processor


def _unified(transformers, folder):
    images = on_pillow(
        "gemma4_unified.image_processing_gemma4_unified", "Gemma4UnifiedImageProcessor"
    )
    processor = _processor(transformers, folder, transformers.Gemma4UnifiedProcessor, images)
    config = transformers.Gemma4UnifiedConfig(
        text_config=_TEXT | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
        vision_config=_IMAGES | {"mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 20},
        audio_config={"audio_embed_dim": 32},
        image_token_id=processor.image_token_id,
    )
    return config, processor


_small = functools.partial(
    _gemma4,
    text={
        "hidden_size_per_layer_input": 32,
        "vocab_size_per_layer_input": TEXT["vocab_size"],
        "num_kv_shared_layers": 2,
    },
    vision={"use_clipped_linears": True},
)
_large = functools.partial(
    _gemma4,
    text={"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    vision={"standardize": True},
)
_family = functools.partial(Family, pad="<|image|>", stand_ins={"<|image|>": "<|endoftext|>"})
_BUDGET = {"image_max_tokens": _TOKENS}
FAMILIES = {
    "gemma4-e2b": _family(_small, unwritten=_BUDGET | {"bidirectional": False}),
    "gemma4-31b": _family(_large, bidirectional=True, unwritten=_BUDGET),
    "gemma4-unified": _family(_unified, bidirectional=True, unwritten=_BUDGET),
}
