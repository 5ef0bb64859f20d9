import numpy as np
import torch
import transformers

from llamaloom import Engine
from llamaloom.testing import check_family, tiny_config


def test_it_agrees_with_transformers_and_resumes_from_a_cached_prefix(tmp_path):
    errors = check_family(tiny_config("rwkv"), peer=False, folder=tmp_path)
    assert {"prompt", "token by token", "two at once", "saved state"} <= errors.keys()

    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint").eval()
    first = np.random.default_rng(0).integers(3, 300, 50).tolist()
    second, seen = [*first, 7, 8, 9], []

    def note(_, logits):
        seen.append(logits.copy())
        return logits

    with Engine(tmp_path / "model.gguf") as engine:
        engine.generate(first, max_tokens=1)
        usage = engine.generate(second, max_tokens=1, logits_processor=note).usage
    assert usage.cached_tokens >= 48
    with torch.no_grad():
        expected = reference(torch.tensor([second])).logits[0, -1].numpy()
    assert np.linalg.norm(seen[0] - expected) < 0.01 * np.linalg.norm(expected)
