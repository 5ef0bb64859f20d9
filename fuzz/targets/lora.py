"""A LoRA adapter's GGUF file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from llamaloom.modelfile.lora import LoraFile

from ._files import NUMBERS, gguf_bytes, stored

WORDS = [*NUMBERS, b".lora_a", b".lora_b", b"_norm.weight", b"adapter.alora.invocation_tokens"]
_SHAPES = {"w": (3, 4), "experts": (2, 3, 4), "token_embd.weight": (3, 4)}


def seeds(folder: Path) -> Iterator[bytes]:
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    pairs = [((2, 4), (3, 2)), ((2, 1, 4), (2, 3, 1)), ((3, 2), (4, 2))]
    for name, (a, b) in zip(_SHAPES, pairs, strict=True):
        tensors = {f"{name}.lora_a": stored(np.ones(a)), f"{name}.lora_b": stored(np.ones(b))}
        yield gguf_bytes({**keys, "adapter.lora.alpha": 8.0}, tensors)


def run(data: bytes, folder: Path) -> None:
    (path := folder / "input").write_bytes(data)
    with LoraFile(path) as file:
        file.check("llama", _SHAPES)
        for pair in file.pairs.values():
            assert file.read(pair.a).size and file.read(pair.b).size
