"""A draft head changes no answer, and its KV cache follows the model's."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from llamaloom import Engine, cli
from llamaloom.engine.speculative.draft_head import HeadDrafter
from llamaloom.errors import InputError, ModelFileError
from llamaloom.runtime.runner import ModelRunner
from llamaloom.testing.reference import row_errors
from tests.architectures.mtp import our_drafts, with_mtp
from tests.engine.test_drafting import GREEDY, PROMPTS, drafted, eager, oracle, wholes  # noqa: F401
from tests.models import random_tokens, rewritten

pytestmark = pytest.mark.usefixtures("eager", "own_products")
SHORT = GREEDY | {"max_tokens": 20}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {name: with_mtp(name, tmp_path_factory.mktemp(name)) for name in ("qwen35", "glm4moe")}


@pytest.fixture(params=["qwen35", "glm4moe"])
def path(request, files):
    return files[request.param]


@pytest.fixture
def seen(monkeypatch):
    """For each text that the head has drafted after, the logits of every such time."""
    found, texts, propose, draft = {}, {}, HeadDrafter.propose, ModelRunner.draft

    def proposing(self, requests, budget):
        texts.update({one.running.sequence: tuple(one.tokens) for one in requests})
        return propose(self, requests, budget)

    def drafting(self, batch):
        logits, hidden = draft(self, batch)
        for sequence, row in zip(batch.rows_by_sequence(), logits, strict=True):
            if sequence in texts:
                found.setdefault(texts.pop(sequence), []).append(row)
        return [logits, hidden]

    monkeypatch.setattr(HeadDrafter, "propose", proposing)
    monkeypatch.setattr(ModelRunner, "draft", drafting)
    return found


@pytest.mark.parametrize("name", ["glm4moe", "glm4"])
def test_drafts_are_those_of_transformers_mtp_layer(name, tmp_path):
    path, folder, tokens = with_mtp(name, tmp_path), tmp_path / "checkpoint", random_tokens(42)
    config, stored = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    count = config["num_hidden_layers"]
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, longer = load(folder), load(folder, num_hidden_layers=count + 1)
    layer = MtpLayer(model.config, type(model.model.layers[0]), type(model.model.norm), 0)
    own = {n.removeprefix(f"model.layers.{count}."): v for n, v in load_file(stored).items()}
    layer.load_state_dict(own | {"post_norm.weight": own["shared_head.norm.weight"]}, strict=False)
    layer.mtp_block = longer.model.layers[count]
    with torch.no_grad():
        hidden = model.model(torch.tensor([tokens[:40]])).last_hidden_state
        hidden, expected = torch.cat([0 * hidden[:, :1], hidden], 1), []
        for end in 41, 42:
            x, places = model.model.embed_tokens(torch.tensor([tokens[:end]])), torch.arange(end)
            last = layer(x, hidden, model.model.rotary_emb(x, places[None]), None, None, None)
            hidden = torch.cat([hidden, last[:, -1:]], 1)
            expected.append(model.lm_head(last[0, -1]).numpy())
    for options in {}, {"kernels": True}:
        found = our_drafts(path, tokens[:40], tokens[40:], mtp=True, **options)
        assert row_errors(found, np.array(expected)).max() < 0.01


def test_answers_and_drafts_depend_on_no_batch_chunk_or_accepted_draft(path, seen):
    with Engine(path, mtp=False, lookup=False) as engine:
        plain = engine.generate(PROMPTS, **SHORT, logprobs=1)
    assert not seen
    others = {"mtp": True, "draft_model": oracle(wholes(PROMPTS, plain), wrong=0.3), "draft_max": 3}
    for options in {"draft_max": 2}, others | {"n_ubatch": 24, "overlap": False}:
        with Engine(path, lookup=False, **options) as engine:
            answers = engine.generate(PROMPTS, **SHORT, logprobs=1)
            engine._model.loop.batch_scheduler.kv_cache_manager.prefix_cache.clear()
            table = engine._model.runner.pages
            assert (table.allocator.used, table.states.used) == (0, 1)
        assert [(a.tokens, a.logprobs) for a in answers] == [(a.tokens, a.logprobs) for a in plain]
    assert drafted(answers)[0] > 10
    twice = [rows for rows in seen.values() if len(rows) == 2]
    assert len(twice) > 10
    assert all(np.array_equal(*rows) for rows in twice)


def test_it_drafts_after_preemption_and_a_cached_prefix(path, seen):
    prompts = [random_tokens(62, seed=seed) for seed in range(3)]
    with Engine(path, mtp=False, lookup=False) as engine:
        plain = [answer.tokens for answer in engine.generate(prompts, **SHORT)]
    with Engine(path, lookup=False, n_ctx=256, draft_max=2, overlap=True) as engine:
        assert [answer.tokens for answer in engine.generate(prompts, **SHORT)] == plain
        assert engine._model.loop.batch_scheduler.preemptions
        for _ in range(2):
            again = engine.generate(prompts[0], **SHORT)
    assert again.tokens == plain[0]
    assert again.usage.cached_tokens > 50
    assert again.usage.drafted_tokens
    # Only the first token after a cached prefix lacks the hidden state before it.
    rows = [np.array(rows) for rows in seen.values() if len(rows) > 1]
    assert np.median([row_errors(one[:1], one[-1:]) for one in rows]) < 0.1


def test_a_state_carries_the_heads_cache_and_loads_with_or_without_it(path, seen):
    prompt, states, answers = random_tokens(40), {}, []
    for mtp in False, True:
        with Engine(path, mtp=mtp, lookup=False, draft_max=1) as engine:
            states[mtp] = engine.save_state(prompt)
            answers.append(engine.generate([*prompt, 5, 6], **SHORT))
    for saved, mtp in (True, True), (False, True), (True, False):
        with Engine(path, mtp=mtp, lookup=False, draft_max=1) as engine:
            engine.load_state(states[saved])
            answers.append(engine.generate([*prompt, 5, 6], **SHORT))
            assert answers[-1].usage.cached_tokens == len(prompt) - 1
            assert answers[-1].tokens[:8] == answers[0].tokens[:8]
    computed, loaded, blank = next(rows for rows in seen.values() if len(rows) == 3)
    near, far = (row_errors(rows[None], computed[None]) for rows in (loaded, blank))
    assert near < 0.02 < far < 1


def test_the_embedding_and_the_output_are_loaded_once(files, tmp_path):
    copy = np.ones((320, 128), np.float32)
    copies = {f"blk.2.nextn.{name}.weight": copy for name in ("embed_tokens", "shared_head_head")}
    with Engine(rewritten(files["glm4moe"], tmp_path / "a.gguf", tensors=copies)) as engine:
        placements = set(engine._model.runner.plan.weights.placements.values())
    assert any(".nextn." in p.tensor.name for p in placements)
    assert sum(p.shape == copy.shape for p in placements) == 2


def test_the_plan_says_whether_it_drafts(files, capsys):
    for flags, said in (
        ((), "MTP drafts while that pays"),
        (("--no-mtp",), "not loaded, as asked"),
        (("--no-kernels",), "could change the rounding"),
    ):
        assert cli.main(["inspect", str(files["qwen35"]), "--plan", *flags]) == 0
        assert said in capsys.readouterr().out


def test_a_damaged_layer_stops_only_those_who_ask_for_it(files, tmp_path, any_file):
    broken = rewritten(files["qwen35"], tmp_path / "a.gguf", tensors={"blk.3.attn_q.weight": None})
    with Engine(broken, lookup=False) as engine:
        assert engine.generate(PROMPTS[0], **SHORT).usage.drafted_tokens == 0
    with pytest.raises(ModelFileError, match=r"blk\.3\.attn_q\.weight is missing"):
        Engine(broken, mtp=True)
    with pytest.raises(InputError, match="has no MTP layer"):
        Engine(any_file, mtp=True)
