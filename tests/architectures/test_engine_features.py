"""What every decoder gets from the engine, with no word in its module."""

import numpy as np
import pytest

from llamaloom import Engine, nn
from llamaloom.testing.reference import row_errors
from tests.adapters import LORA_KEYS, read_tensors, write_tensors
from tests.architectures.families import CASES, prepared
from tests.models import loaded, logits_of, random_tokens, rewritten, run

TOKENS = random_tokens(70, below=250)
FIRST_CASES = {case.architecture: name for name, case in reversed(CASES.items())}


def with_adapter(model, path):
    """A random adapter for each matrix of the blocks, and the model with it added in numpy."""
    chance, tensors, pairs = np.random.default_rng(0), read_tensors(path), {}
    for prefix, module in model.modules():
        name = prefix + "weight"
        is_matrix = isinstance(module, nn.Linear | nn.Experts | nn.HeadLinear)
        if is_matrix and name in tensors and name.startswith("blk.") and tensors[name].ndim > 1:
            *experts, rows, columns = tensors[name].shape
            a = chance.normal(0, columns**-0.5, (*experts, 8, columns)).astype(np.float32)
            b = chance.normal(0, 0.1, (*experts, rows, 8)).astype(np.float32)
            pairs |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
            tensors[name] += b @ a
    return pairs, rewritten(path, path.with_name("merged.gguf"), tensors=tensors)


@pytest.mark.usefixtures("own_products")
@pytest.mark.parametrize("architecture", FIRST_CASES)
def test_batching_prefix_reuse_and_lora(architecture, tmp_path):
    _, path = prepared(FIRST_CASES[architecture], tmp_path)
    with loaded(path, n_ctx=512) as model:
        runner = model.runner
        if not runner.plan.model.decoder_only or "logits" not in runner.plan.signature.shapes:
            pytest.skip("it is no decoder")
        whole, pieces = run(model, TOKENS), run(model, TOKENS, chunk=3, sequence=1)
        single = run(model, TOKENS[:30], chunk=1, sequence=2)
        # Prompt lookup is on by default wherever this is claimed.
        if runner.batch_invariant:
            assert np.array_equal(pieces, whole) and np.array_equal(single, whole[:30])
        pairs, merged = with_adapter(runner.definition.model, path)

    with Engine(path, n_ctx=512) as engine:
        options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
        first, again = (engine.generate(TOKENS, **options) for _ in range(2))
    assert again.usage.cached_tokens == len(TOKENS) - 1 and again.tokens == first.tokens

    # Medians, since rounding chooses other experts for a few tokens.
    lora = write_tensors(tmp_path / "lora.gguf", architecture, pairs, LORA_KEYS)
    expected = logits_of(merged, TOKENS, n_ctx=512)
    assert np.median(row_errors(whole, expected)) > 0.05
    assert np.median(row_errors(logits_of(path, TOKENS, lora=lora, n_ctx=512), expected)) < 0.01
