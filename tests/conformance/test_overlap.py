"""Overlap scheduling is on by default, and on the devices too it changes no answer."""

import pytest

from llamaloom import Engine
from llamaloom.engine.overlap_executor import OverlapExecutor
from tests.conformance.test_logits import SIZES
from tests.models import loaded, random_tokens


def answers(engine):
    """Each step has the same requests on both paths, since a device's logits depend on that."""
    prompts, options = [random_tokens(9, seed=seed) for seed in range(3)], {"ignore_eos": True}
    made = engine.generate(prompts, max_tokens=20, seed=1, **options)
    stop = lambda tokens, _: len(tokens) == 15  # noqa: E731
    made.append(engine.generate(prompts[0], seed=2, stopping_criteria=stop, **options))
    made.append(engine.generate(prompts[0] + made[-1].tokens, max_tokens=8, seed=3, **options))
    return [(answer.tokens, answer.usage) for answer in made]


@pytest.mark.parametrize(
    ("model", "mode"),
    [("small_file", "layer"), ("recurrent_file", "layer"), ("small_file", "tensor")],
)
def test_the_same_answers_as_the_plain_path(model, mode, gpus, request):
    if mode == "tensor" and len(gpus.names) != 2:
        pytest.skip("it needs two devices")
    path, options = request.getfixturevalue(model), gpus.options | SIZES | {"split_mode": mode}
    with Engine(path, **options, overlap=False) as engine:
        expected = answers(engine)
    with Engine(path, **options) as engine:
        assert answers(engine) == expected
        assert engine._model.loop.executor.steps_ahead > 20


def test_layers_on_the_cpu_keep_the_plain_path(small_file, gpus):
    with loaded(small_file, **gpus.options | {"n_gpu_layers": 2}, **SIZES) as model:
        assert not isinstance(model.loop.executor, OverlapExecutor)
