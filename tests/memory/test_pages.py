import random

import numpy as np
import pytest

from llamaloom.errors import ContextOverflowError
from llamaloom.memory import PAGE_SIZE, Batch, PageTable, PreparedBatch
from llamaloom.runtime.attention.masks import MaskRule, mask_by_page


@pytest.mark.parametrize("seed", range(5))
def test_each_token_sees_its_own_past_and_no_page_leaks(seed):
    """`pool` plays the KV cache: each cell holds the (sequence, position) last written to it."""
    choose = random.Random(seed)
    table, lengths, pool = PageTable(12), dict.fromkeys(range(4), 0), {}
    for _ in range(300):
        sequence = choose.randrange(4)
        lengths[sequence] = min(lengths[sequence], choose.randrange(100))
        table.truncate(sequence, lengths[sequence])

        owners = choose.choices(range(4), k=choose.randint(1, 30))
        positions = [lengths[s] + owners[:row].count(s) for row, s in enumerate(owners)]
        grown = {s: length + owners.count(s) for s, length in lengths.items()}
        batch = Batch([0] * len(owners), positions, owners, [])
        if sum(-(-length // PAGE_SIZE) for length in grown.values()) > 12:
            with pytest.raises(ContextOverflowError):
                PreparedBatch(batch, table)
        else:
            step, lengths = PreparedBatch(batch, table), grown
            pool |= dict(zip(step.cells(), zip(owners, positions, strict=True), strict=True))
            for row, visible in enumerate(
                mask_by_page(step, MaskRule(), step.members, step.reach()) == 0
            ):
                seen = sorted(pool[slot] for slot in np.flatnonzero(visible))
                assert seen == [(owners[row], p) for p in range(positions[row] + 1)]
        assert table.num_free_pages == 12 - sum(-(-n // PAGE_SIZE) for n in lengths.values())


def test_the_lowest_free_pages_go_first():
    table = PageTable(100)
    for sequence in (0, 1, 0, 2):
        table.extend({sequence: PAGE_SIZE})
    table.truncate(0, 0)
    table.extend({3: 3 * PAGE_SIZE})
    assert table.pages(3) == [0, 2, 4]
