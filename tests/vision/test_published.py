"""Beside llama.cpp's own encoder, and with SmolVLM's weights."""

import sys
from contextlib import closing

import numpy as np
import pytest

from benchmarks.vision import MODEL, peer_library
from benchmarks.workers import Worker
from llamaloom import nn
from llamaloom.hub import find_projector
from llamaloom.system.host import cache_folder
from llamaloom.tools.commands.convert import convert
from tests.vision.checkpoints import A_FEW, WIDTH, features
from tests.vision.encoding import distance, encoded, opened, picture, tiny

USERS_CACHE = cache_folder()


@pytest.fixture
def built_peer(monkeypatch):
    """Compiling llama.cpp takes minutes, so the benchmarks' build is shared."""
    monkeypatch.setenv("LLAMALOOM_CACHE", str(USERS_CACHE))


@pytest.mark.llama_tools
@pytest.mark.parametrize("family", A_FEW)
def test_llama_cpp_runs_our_files(family, built_peer, monkeypatch, tmp_path):
    folder, mmproj, *_ = tiny(family)
    sizes = {"idefics3": (96, 96), "llava": (35, 35), "gemma3": (56, 56), "qwen3vl": (56, 40)}
    image = picture(*sizes[family])  # It needs no resizing.
    # llama.cpp puts CLIP's class token after the patches, and transformers before them.
    monkeypatch.setattr(nn, "stack", lambda first, second, stack=nn.stack: stack(second, first))
    image.save(tmp_path / "image.png")
    convert(folder, tmp_path / "model.gguf")
    with opened(mmproj) as projector:
        ours, width = projector.encode(image, 0), projector.encoder.depth * WIDTH
    paths = {"library": peer_library(), "model": tmp_path / "model.gguf", "mmproj": mmproj}
    paths = {name: str(path) for name, path in (paths | {"image": tmp_path / "image.png"}).items()}
    settings = {"threads": 1, "flash": False, "width": width}
    with closing(Worker(sys.executable, "run_encoder.py", **paths, **settings)) as peer:
        peer.ask(tiles=1, save=str(tmp_path / "theirs.npy"))
    assert distance(ours, np.load(tmp_path / "theirs.npy")) < 5e-3


@pytest.mark.weights
def test_smolvlm_gives_transformers_embeddings():
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype="float32")
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    image = picture(451, 100)  # Five tiles.
    wanted, _ = features(model.eval(), processor, image)
    with opened(find_projector(f"{MODEL}:F16"), options={"n_threads": 2}) as projector:
        assert distance(encoded(projector, image), wanted) < 1e-2
