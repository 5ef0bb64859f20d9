"""The model and mmproj files that we write must mean the same to llama.cpp's libmtmd."""

import sys
from collections.abc import Callable
from contextlib import closing
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pytest

from benchmarks.workers import Worker
from llamaloom import nn
from llamaloom.tools.commands.convert import convert
from llamaloom_architectures import _native, clip_lfm2
from tests.models import rewritten
from tests.vision.checkpoints import FAMILIES, WIDTH
from tests.vision.encoding import distance, opened, picture, tiny

pytestmark = pytest.mark.peer


class Case(NamedTuple):
    """Where llama.cpp differs from transformers, `keys` and `patch` make ours differ likewise."""

    size: tuple[int, int] = (56, 40)
    """One at which neither resizes the image's first tile."""
    max_tokens: int = 0
    """Our limit, where llama.cpp ignores the file's and enlarges so small an image."""
    keys: dict | None = None
    patch: Callable = lambda monkeypatch: None


def _class_token_last(monkeypatch):
    monkeypatch.setattr(nn, "stack", lambda first, second, stack=nn.stack: stack(second, first))


def _antialiased_positions(monkeypatch):
    monkeypatch.setattr(_native, "linear", lambda at, side: clip_lfm2._antialiased(len(at), side))


def _positions_for_a_tenth_of_a_patch_more(monkeypatch):
    def centres(count, side):
        return (np.arange(count) + 0.5) * side / (count + 0.1) - 0.5

    monkeypatch.setattr(_native, "centres", centres)


CASES = {
    "gemma3": Case((56, 56)),
    **{f"gemma4-{kind}": Case((120, 84), max_tokens=70) for kind in ("e2b", "31b", "unified")},
    "hunyuanvl": Case(patch=_positions_for_a_tenth_of_a_patch_more),
    "idefics3": Case((96, 96)),
    "lfm2": Case((320, 224), max_tokens=70),
    "llava": Case((35, 35), patch=_class_token_last),
    "llava-next": Case((35, 35), patch=_class_token_last),
    # Its merger's norm has the vision tower's epsilon, and not the language model's.
    "mistral3": Case((56, 42), keys={"clip.vision.projector.norm_epsilon": 1e-5}),
    "paddleocr": Case((72, 16), patch=_antialiased_positions),
    "pixtral": Case((56, 42)),
    # Its windows are those of the published models, whatever the file says.
    "qwen25vl": Case((136, 16), keys={"clip.vision.window_size": 112}),
}


def in_llama_cpp(model, mmproj, image, width):
    """The embeddings of an image's first tile. A failed assertion there ends only the worker."""
    image.save(png := model.with_name("image.png"))
    library = next((files("llama_cpp") / "lib").glob("*mtmd.[sd][oyl]*"))
    paths = {"library": library, "model": model, "mmproj": mmproj, "image": png}
    settings = {name: str(path) for name, path in paths.items()}
    settings |= {"threads": 1, "flash": False, "width": width}
    with closing(Worker(sys.executable, "run_encoder.py", 0, **settings)) as peer:
        peer.ask(tiles=1, save=str(saved := model.with_name("theirs.npy")))
    return np.load(saved)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_our_embeddings(family, monkeypatch, tmp_path):
    case, (folder, mmproj, *_) = CASES.get(family, Case()), tiny(family)
    image = picture(*case.size)
    case.patch(monkeypatch)
    alike = rewritten(mmproj, tmp_path / "alike.gguf", keys=case.keys) if case.keys else mmproj
    limit = {"image_max_tokens": case.max_tokens} if case.max_tokens else {}
    with opened(alike, **limit) as projector:
        ours, width = projector.encode(image, 0), projector.encoder.depth * WIDTH
    convert(folder, model := tmp_path / "model.gguf")
    assert distance(ours, in_llama_cpp(model, mmproj, image, width)) < 5e-3
    # llama.cpp needs some tensors in F32, whatever the type of the others.
    convert(folder, half := tmp_path / "half.gguf", "F16", mmproj=True)
    assert distance(ours, in_llama_cpp(model, half, image, width)) < 1e-2
