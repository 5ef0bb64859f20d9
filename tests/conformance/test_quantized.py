"""A quantized context on the devices.

The least difference in a key can tip its rounding, and that moves the logits by as much as
quantizing does, which for 8 bits is about 2%. So reading is compared on the same stored values,
and writing in the first layer, whose inputs are the same.
"""

from typing import get_args

import numpy as np
import pytest

from llamaloom import Engine
from llamaloom.config.options import CacheType
from llamaloom.ggml.types import dequantize
from tests.checkpoints import relative_error
from tests.conformance.conftest import CPU
from tests.conformance.test_logits import LIMIT, SIZES, TEXT
from tests.models import first_logits, loaded, random_tokens, run

Q8 = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}


def stored(model, sequence=0):
    memory = model.runner.kv_cache.read(model.runner.pages.prefix(sequence))
    return [dequantize(part, memory.key_type).reshape(memory.length, -1) for part in memory.parts]


def test_the_devices_read_it_as_the_cpu_does(file, gpus):
    with Engine(file, **gpus.options, **SIZES, **Q8) as engine:
        tokens = engine._model.encode(TEXT)[:24]
        state, logits = engine.save_state(tokens), first_logits(engine, tokens)
        gpus.check_ran(engine._model.runner, prompt=False)
    errors = []
    # ggml's CPU attention also rounds the queries to 8 bits, and ours does not. Either is right.
    for kernels in True, False:
        with Engine(file, **CPU, **Q8, kernels=kernels) as cpu:
            cpu.load_state(state)
            errors.append(relative_error(logits, first_logits(cpu, tokens)))
    assert min(errors) < LIMIT


def test_the_devices_write_it_as_the_cpu_does(file, gpus):
    with loaded(file, **CPU, **Q8) as cpu, loaded(file, **gpus.options, **SIZES, **Q8) as model:
        tokens = cpu.encode(TEXT)[:24]
        run(cpu, tokens), run(model, tokens)
        for ours, theirs in zip(stored(model)[:2], stored(cpu), strict=False):
            assert relative_error(ours, theirs) < LIMIT


@pytest.mark.parametrize("kind", [kind for kind in get_args(CacheType) if kind != "f16"])
def test_moving_a_page_keeps_its_values(small_file, gpus, kind):
    with loaded(small_file, **gpus.options, **SIZES, cache_type_k=kind, cache_type_v=kind) as model:
        pages = model.runner.pages
        run(model, random_tokens(25))
        pages.adopt(1, pages.prefix(0))
        run(model, [5]), run(model, [6], sequence=1)
        assert pages.pages(0) != pages.pages(1)
        for original, copy in zip(stored(model, 0), stored(model, 1), strict=True):
            np.testing.assert_array_equal(original[:25], copy[:25])
