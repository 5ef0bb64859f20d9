import random

import numpy as np
import pytest

from llamaloom.memory import (
    PAGE_SIZE,
    Batch,
    PageTable,
    PhysicalPageMap,
    PrefixCache,
    PreparedBatch,
)

BLOCK = 4


@pytest.mark.parametrize("seed", range(20))
def test_sequences_keep_their_tokens_at_the_start_of_the_kv_cache(seed):
    choose = random.Random(seed)
    table = PageTable(40)
    page_map, cache = PhysicalPageMap(table, block=BLOCK), PrefixCache(table)
    pool, texts, past = np.full((40, PAGE_SIZE), -1), {}, [[]]
    for _ in range(150):
        sequence = choose.randrange(3)
        if sequence not in texts or len(texts[sequence]) > 90 or choose.random() < 0.2:
            if sequence in texts:
                cache.add(None, texts[sequence], table.prefix(sequence))
                past.append(texts[sequence])
            start = choose.choice(past)[: choose.randrange(90)]
            prefix, _ = cache.find(None, start)
            table.adopt(sequence, prefix)
            texts[sequence] = start[: prefix.length]
        text, new = texts[sequence], choose.choices(range(50), k=choose.randint(1, 30))
        wanted = {sequence: len(new)}
        assert cache.evict_until(lambda wanted=wanted: table.needed(wanted) <= table.num_free_pages)
        positions = range(len(text), len(text) + len(new))
        step = PreparedBatch(Batch(new, positions, [sequence] * len(new), []), table)
        for source, target in map(page_map.physical, step.copies):
            pool[target] = pool[source]
        for a, b in page_map.compact(step):
            pool[[a, b]] = pool[[b, a]]
        pool.reshape(-1)[step.cells()] = new
        text += new

        assert step.reach() < (len(table.running_pages()) + BLOCK) * PAGE_SIZE
        for other, tokens in texts.items():
            assert (
                pool[page_map.physical(table.pages(other))].reshape(-1)[: len(tokens)].tolist()
                == tokens
            )
