from pathlib import Path

import pytest

from tests.checkpoints import save_checkpoint
from tests.models import converted

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of converted models."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLAMALOOM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def corpus():
    folder = Path(__file__).resolve().parents[2] / "shared" / "corpus"
    if not folder.is_dir():
        pytest.skip(f"the public test files are not at {folder}")
    return folder


@pytest.fixture(scope="session")
def smollm_folder():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"]))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_checkpoint(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_file(tiny_folder, tmp_path_factory):
    return converted(tiny_folder, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture(scope="session")
def smollm_f16(smollm_folder, tmp_path_factory):
    return converted(smollm_folder, tmp_path_factory.mktemp("gguf") / "smollm.gguf", "F16")
