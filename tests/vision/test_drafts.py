"""Draft heads after images."""

import pytest

from llamaloom import Engine, tools
from tests.architectures.mtp import MTP_CASES, add_mtp
from tests.engine.test_drafting import GREEDY, eager  # noqa: F401
from tests.vision.checkpoints import tiny_vision_checkpoint
from tests.vision.pictures import noise, png, question


@pytest.mark.usefixtures("eager", "own_products")
def test_mtp_drafts_after_an_image_and_changes_no_answer(tmp_path):
    tiny_vision_checkpoint("qwen35", checkpoint := tmp_path / "checkpoint")
    add_mtp(checkpoint, MTP_CASES["qwen35"])
    tools.convert(checkpoint, path := tmp_path / "model.gguf", "F32")
    tools.convert(checkpoint, mmproj := tmp_path / "mmproj.gguf", "F32", mmproj=True)
    options, messages = GREEDY | {"max_tokens": 12, "logprobs": 1}, question(png(noise(61, 43)))
    with Engine(path, mmproj=mmproj, lookup=False, mtp=False) as engine:
        expected = engine.chat(messages, **options)
    with Engine(path, mmproj=mmproj, lookup=False) as engine:
        found = engine.chat(messages, **options)
    assert (found.tokens, found.logprobs) == (expected.tokens, expected.logprobs)
    assert found.usage.drafted_tokens
