"""Tiny configs. Each module here has the `CASES` of one kind of model."""

import itertools
import json
import re
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import save_file

from llamaloom.testing import tiny_config
from llamaloom.testing.checkpoints import VOCAB_SIZE, save_random_model, save_tokenizer


@dataclass(frozen=True)
class Case:
    """A model of transformers."""

    architecture: str
    model_type: str
    settings: dict
    model_class: str | None = None
    unlike: str = ""
    """Why llama.cpp gives other numbers than transformers, if it does."""
    published: dict = field(default_factory=dict)
    """What llama.cpp's converter needs in a config.json, and transformers does not write."""
    transposed: str = ""
    """A part of the names of tensors that published checkpoints store transposed."""
    unconverted: str = ""
    """Why llama.cpp's converter cannot write this model, if it cannot."""

    def config(self, **sizes):
        return tiny_config(self.model_type, **self.settings | sizes)

    def save(self, folder, **sizes):
        return save_random_model(self.config(**sizes), folder, self.model_class)


@dataclass(frozen=True)
class CustomCase:
    """A checkpoint whose code is not in transformers, so that llama.cpp is the only reference."""

    architecture: str
    settings: dict
    """Its config.json."""
    tensors: dict
    """Shapes by name. As in a shell, `{a,b}` and `{0..7}` stand for several names."""
    unlike = unconverted = transposed = ""
    published = {}  # noqa: RUF012

    def save(self, folder):
        random, values = np.random.default_rng(0), {}
        for pattern, shape in self.tensors.items():
            for name in _expanded(pattern):
                if name.endswith("A_log"):
                    values[name] = random.uniform(-5, 0, shape)
                elif len(shape) > 1:
                    values[name] = random.normal(0, 1.2 * shape[-1] ** -0.5, shape)
                elif "bias" in name:
                    values[name] = random.normal(0, 0.3, shape)
                else:
                    values[name] = random.uniform(0.7, 1.5, shape)
        folder.mkdir(parents=True)
        save_file(
            {n: v.astype(np.float32) for n, v in values.items()}, folder / "model.safetensors"
        )
        save_tokenizer(folder)
        usual = {"vocab_size": VOCAB_SIZE, "bos_token_id": 0, "eos_token_id": 2}
        (folder / "config.json").write_text(json.dumps(usual | self.settings))


def _expanded(pattern):
    parts = []
    for part in re.split(r"[{}]", pattern):
        first, dots, last = part.partition("..")
        parts.append(map(str, range(int(first), int(last) + 1)) if dots else part.split(","))
    return map("".join, itertools.product(*parts))


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


LOCAL, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
WINDOW = {"sliding_window": 24}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "num_hidden_layers": 3,
}
