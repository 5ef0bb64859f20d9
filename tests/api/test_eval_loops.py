"""Token-by-token `eval` and `generate` keep their sequence, and give what one long prompt gives."""

import itertools
import random
from unittest import mock

import numpy as np
import pytest

from llamaloom.api.callbacks import TokenArrays
from llamaloom.llama_cpp import Llama
from llamaloom.memory import PrefixCache
from tests.models import logits_of, random_tokens


@pytest.mark.usefixtures("own_products")
def test_evals_among_rewinds_and_other_requests_give_the_prompts_logits(any_file):
    choose, text = random.Random(0), random_tokens(90)
    expected = logits_of(any_file, text)
    with Llama(str(any_file), n_ctx=128, verbose=False) as model:
        while (done := model.n_tokens) < len(text):
            model.eval(text[done : done + choose.choice([1, 1, 1, 1, 5])])
            assert np.array_equal(model.scores[model.n_tokens - 1], expected[model.n_tokens - 1])
            if choose.random() < 0.1:
                model.n_tokens = max(0, model.n_tokens - 3)
            elif choose.random() < 0.1:
                next(model.generate(random_tokens(100, seed=done), reset=True))
                model.n_tokens = 0
                model.eval(text[:done])


def test_a_loop_looks_its_text_up_only_at_the_start(any_file):
    spy = mock.patch.object(PrefixCache, "_match", autospec=True, side_effect=PrefixCache._match)
    with Llama(str(any_file), n_ctx=128, verbose=False) as model:
        tokens = model.generate(prompt := random_tokens(40), temp=0)
        answer = [next(tokens), next(tokens)]
        with spy as match:
            answer += itertools.islice(tokens, 20)
        assert not match.called and model._input_ids.tolist() == prompt + answer[:-1]
        model.eval(answer[-1:])
        with spy as match:
            for _ in range(20):
                model.eval([model.sample(temp=0)])
        assert not match.called
        whole = model._input_ids.tolist()
        runner = model._model.runner
        with mock.patch.object(runner, "forward", wraps=runner.forward) as forward:
            model.create_completion([*whole, 5], max_tokens=1)
        assert [call.args[0].tokens for call in forward.call_args_list] == [[5]]


def test_callbacks_get_new_arrays_of_lists_that_grow_shrink_and_change():
    choose, as_array, tokens = random.Random(0), TokenArrays(), []
    for _ in range(300):
        tokens[choose.randint(max(len(tokens) - 2, 0), len(tokens) + 9) :] = random_tokens(
            choose.randrange(4), seed=choose.randrange(99)
        )
        array = as_array(tokens)
        assert array.tolist() == tokens and array.dtype == np.intc
        array[:] = -1
