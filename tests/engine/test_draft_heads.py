"""A draft head changes no answer, and its KV cache follows the model's."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.modeling_layers import MtpLayer

from benchmarks import mtp
from llamaloom import Engine, cli, tools
from llamaloom.engine.speculative.draft_head import HeadDrafter
from llamaloom.errors import ComputeError, InputError, ModelFileError
from llamaloom.hookspecs import Drafter, DraftKind
from llamaloom.runtime.loading.weights import Weights
from llamaloom.runtime.runner import ModelRunner
from llamaloom.testing.reference import row_errors
from tests.architectures.mtp import our_drafts, with_mtp
from tests.engine.test_drafting import GREEDY, PROMPTS, drafted, eager, oracle, wholes  # noqa: F401
from tests.models import random_tokens, rewritten
from tests.test_faulty_plugins import register  # noqa: F401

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

    def drafting(self, batch, first):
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
    twice = list(filter(_twice, seen.values()))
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
    for on in False, True:
        with Engine(path, mtp=on, lookup=False, draft_max=1) as engine:
            states[on] = engine.save_state(prompt)
            answers.append(engine.generate([*prompt, 5, 6], **SHORT))
    for saved, on in (True, True), (False, True), (True, False):
        with Engine(path, mtp=on, lookup=False, draft_max=1) as engine:
            engine.load_state(states[saved])
            answers.append(engine.generate([*prompt, 5, 6], **SHORT))
            assert answers[-1].usage.cached_tokens == len(prompt) - 1
            assert answers[-1].tokens[:8] == answers[0].tokens[:8]
    computed, loaded, blank = next(rows for rows in seen.values() if len(rows) == 3)
    near, far = (row_errors(rows[None], computed[None]) for rows in (loaded, blank))
    assert near < 0.02 < far < 1


@pytest.mark.parametrize("common", [True, False])
def test_a_head_that_is_built_to_be_right_at_85_percent_is_so(common, tmp_path, monkeypatch):
    sizes = mtp.QWEN | {"vocab_size": 16384, "layers": 4, "width": 256, "hidden_width": 256}
    sizes |= {"heads": 2, "delta_heads": 2, "key_heads": 2, "delta_width": 256}
    cycle, widths, draft = (
        mtp.cycle_of(4096 if common else 16384),
        set(),
        ModelRunner.draft,
    )
    mtp.write_model(path := tmp_path / "model.gguf", sizes, cycle, 0.85)

    def drafting(*arguments, **options):
        widths.add((results := draft(*arguments, **options))[0].shape[1])
        return results

    monkeypatch.setattr(ModelRunner, "draft", drafting)
    with Engine(path, lookup=False) as engine:
        for most, least in (1, 0.8), (3, 0.6):
            answer = engine.generate(
                cycle[:16].tolist(), **GREEDY | {"max_tokens": 180}, draft_max=most
            )
            assert answer.tokens == cycle[16:196].tolist()
            assert least < answer.usage.accepted_tokens / answer.usage.drafted_tokens < 0.9
    assert widths == {4096 if common else 16384}


def test_a_quantization_that_needs_an_imatrix_needs_none_for_the_mtp_layer(tmp_path):
    sizes = mtp.QWEN | {"vocab_size": 512, "layers": 1, "width": 256, "hidden_width": 256}
    sizes |= {"heads": 2, "delta_heads": 2, "key_heads": 2, "delta_width": 256}
    mtp.write_model(path := tmp_path / "model.gguf", sizes, mtp.cycle_of(512), 0.85)
    tools.imatrix(path, text="a fox " * 30, output=(matrix := tmp_path / "imatrix.gguf"), n_ctx=64)
    tools.quantize(
        path, low := tmp_path / "low.gguf", "Q2_K_S", imatrix=matrix, allow_requantize=True
    )
    types = {tensor.name: tensor.type for tensor in tools.inspect(low).tensors}
    assert (types["blk.0.ffn_up.weight"], types["blk.1.ffn_up.weight"]) == ("Q2_K", "Q4_K")


def test_a_disk_cache_keeps_the_heads_cache(path, seen, tmp_path):
    prompt = random_tokens(80)
    for _ in range(2):
        with Engine(path, lookup=False, draft_max=1, cache_dir=tmp_path) as engine:
            answer = engine.generate(prompt, **SHORT)
    assert answer.usage.cached_tokens > 70
    assert np.median([row_errors(a[None], b[None]) for a, b in filter(_twice, seen.values())]) < 0.1


def _twice(rows):
    return len(rows) == 2


def test_a_plugin_reads_the_state_that_chose_the_last_token(any_file, register):  # noqa: F811
    states = {}

    class Reader(Drafter):
        reads_hidden_states = True

        def propose(self, requests, budget):
            states.update({tuple(one.tokens): one.hidden_state for one in requests})
            return [[(one.tokens[-1], DraftKind("same", 0.9))] for one in requests]

    register("drafters", "reader", Reader)
    with Engine(any_file, drafters=["reader"], n_ubatch=32) as engine:
        engine.generate(PROMPTS[2:], **GREEDY | {"max_tokens": 12})
        assert len(states) > 5
        for tokens, state in dict(states).items():
            expected = engine.intermediates(list(tokens[:-1]), "embeddings")["embeddings"][-1]
            assert np.allclose(state, expected, atol=1e-4)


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


def test_a_model_loads_without_its_mtp_layer_if_memory_runs_out(files, monkeypatch):
    pack = Weights._pack

    def packing(self, placements, *others):
        if any(".nextn." in p.tensor.name for p in placements):
            raise ComputeError("Out of memory.")
        pack(self, placements, *others)

    monkeypatch.setattr(Weights, "_pack", packing)
    with Engine(files["qwen35"], lookup=False) as engine:
        assert engine.generate(PROMPTS[0], **SHORT).usage.drafted_tokens == 0
    with pytest.raises(ComputeError):
        Engine(files["qwen35"], mtp=True)


def test_a_damaged_layer_stops_only_those_who_ask_for_it(files, tmp_path, any_file):
    broken = rewritten(files["qwen35"], tmp_path / "a.gguf", tensors={"blk.3.attn_q.weight": None})
    with Engine(broken, lookup=False) as engine:
        assert engine.generate(PROMPTS[0], **SHORT).usage.drafted_tokens == 0
    with pytest.raises(ModelFileError, match=r"blk\.3\.attn_q\.weight is missing"):
        Engine(broken, mtp=True)
    with pytest.raises(InputError, match="has no MTP layer"):
        Engine(any_file, mtp=True)
