"""What the tiny checkpoints of several families are made of."""

from collections.abc import Callable, Mapping
from typing import NamedTuple
from unittest import mock

from llamaloom.testing.checkpoints import save_tokenizer

WIDTH = 128
_ROWS = 384
# fmt: off
TEXT = {
    "vocab_size": _ROWS, "hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 4,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32,
    "max_position_embeddings": 2048, "bos_token_id": 0, "pad_token_id": 1,
}
VISION = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2,
}
# fmt: on


class Family(NamedTuple):
    """How to make a family's checkpoint, and what its encoder must say of itself."""

    make: Callable
    """From the module transformers and a folder to (config, processor)."""
    pad: str = "<image>"
    """The token that transformers' processor writes for each of an image's embeddings."""
    depth: int = 1
    bidirectional: bool = False
    spatial: bool = False
    stand_ins: Mapping = {}
    """For tokens that transformers' prompt has within an image, those that ours has."""
    correct: Callable = lambda model: None
    """Mends a mistake in transformers' model."""
    unconverted: str = ""
    """Why llama.cpp's converter cannot write its mmproj file, if it cannot."""
    unwritten: Mapping = {}
    """Keys under `clip.vision.` that it leaves out, as published models have the usual values."""


def tiny_tokenizer(transformers, folder, special, *, end, **roles):
    save_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json"),
        bos_token="<|endoftext|>",
        eos_token=end,
        pad_token="<|endoftext|>",
        additional_special_tokens=[*special, *roles.values()],
        model_specific_special_tokens=roles,
    )


def content(image):
    return (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% elif part.type == 'text' %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}"
    )


def without_videos(kind, images, tokenizer, template, **absent):
    """A processor of that class without its processor of videos, which needs torchvision."""
    import transformers

    def build(self):
        with mock.patch.object(transformers.ProcessorMixin, "__init__", return_value=None):
            kind.__init__(self, image_processor=images, tokenizer=tokenizer, **absent)
        transformers.ProcessorMixin.__init__(self, images, tokenizer, chat_template=template)

    attributes = classmethod(lambda _: ["image_processor", "tokenizer"])
    return type(kind.__name__, (kind,), {"__init__": build, "get_attributes": attributes})()
