"""Row lists on the devices that have them: decoding, prefill, and both in one batch."""

import pytest

from llamaloom.memory import Batch
from llamaloom.runtime.attention import row_lists
from tests.checkpoints import relative_error
from tests.conformance.conftest import CPU, row_list_nodes
from tests.conformance.test_logits import LIMIT
from tests.introspection import allocated
from tests.models import loaded, random_tokens

LAYERS = 4
STEPS = [
    ({0: 20, 1: 20, 2: 20}, 1),
    ({0: 1, 1: 1, 2: 1}, 1),
    ({0: 1, 1: 1, 3: 60}, 2),
    ({2: 2, 0: 5}, 1),
    ({0: 1, 1: 1, 2: 30, 3: 20}, 3),
    ({3: 1}, 1),
]
"""Each sequence's tokens in a step, and the groups that they make."""
VARIANTS = {"layer": {}, "tensor": {"split_mode": "tensor"}}


def results(runner):
    runner.pages.extend({9: 300})  # So that no sequence is at the start of the pool.
    for seed, (counts, groups) in enumerate(STEPS):
        owners = [sequence for sequence, count in counts.items() for _ in range(count)]
        positions = [runner.pages.length(s) + n for s, own in counts.items() for n in range(own)]
        tokens = random_tokens(len(owners), seed=seed)
        yield runner.run(Batch(tokens, positions, owners, range(len(owners)))), groups


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_kind_of_batch_runs_on_row_lists(small_file, gpus, variant, monkeypatch):
    if not gpus.row_lists or (variant == "tensor" and len(gpus.names) != 2):
        pytest.skip("it needs row lists, and for tensor parallelism two devices")
    monkeypatch.setattr(row_lists, "_MAX_MERGED", 1000)
    with loaded(small_file, **CPU) as cpu:
        expected = [rows for rows, _ in results(cpu.runner)]
    with loaded(small_file, **gpus.options, n_ctx=1024, n_ubatch=64, **VARIANTS[variant]) as model:
        runner = model.runner
        for (rows, groups), wanted in zip(results(runner), expected, strict=True):
            assert relative_error(rows, wanted) < LIMIT
            assert row_list_nodes(runner, gpus.names, single=len(rows) == 1) == LAYERS * groups
        for device, used in allocated(runner).items() if variant == "layer" else ():
            assert tuple(runner.plan.usage()[device]) == pytest.approx(tuple(used), rel=0.1)
