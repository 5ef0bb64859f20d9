import functools

from tests.vision.checkpoints._parts import TEXT, VISION, Family, content, tiny_tokenizer
from tests.vision.checkpoints._pillow import on_pillow

_SIZE, _EPSILON = 140, 0.1
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '[INST]' if m.role == 'user' }}"
    + content("[IMG]")
    + "{{ '[/INST]' if m.role == 'user' else eos_token }}{% endfor %}"
)


def _make(transformers, folder, *, kind, merge, activation, **settings):
    special = ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer, patch = tiny_tokenizer(transformers, folder, special, end="</s>"), 14 // merge
    vision = {"image_size": _SIZE, "patch_size": patch, "hidden_act": activation}
    config = getattr(transformers, kind)(
        text_config=TEXT
        | {"model_type": "mistral", "rms_norm_eps": _EPSILON, "sliding_window": None},
        vision_config=VISION | {"model_type": "pixtral"} | vision,
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        vision_feature_layer=-1,
        **settings,
    )
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": _SIZE}, patch_size=patch)
    kind = on_pillow("pixtral.processing_pixtral", "PixtralProcessor")
    return config, kind(images, tokenizer, patch, merge, _TEMPLATE)


_pixtral = functools.partial(
    _make, kind="LlavaConfig", merge=1, activation="gelu", vision_feature_select_strategy="full"
)
_small = functools.partial(_make, kind="Mistral3Config", merge=2, activation="silu")
FAMILIES = {
    name: Family(
        make,
        pad="[IMG]",
        stand_ins={"[IMG_BREAK]": "[IMG]"},
        unwritten={"projector.norm_epsilon": _EPSILON},
    )
    for name, make in {"pixtral": _pixtral, "mistral3": _small}.items()
}
