"""Attention for batches of several sequences, with row lists and with masks, against numpy."""

import functools
import itertools
import random

import gguf
import numpy as np
import pytest

from llamaloom import nn
from llamaloom.errors import PluginError
from llamaloom.ggml.types import F16, TYPES_BY_NAME
from llamaloom.memory import Batch, Embedded, PageTable, PreparedBatch
from llamaloom.runtime.attention import row_lists
from llamaloom.runtime.attention.base import Extent, Slices
from llamaloom.runtime.attention.masked import FlashAttention, PlainAttention
from llamaloom.runtime.attention.masks import MaskRule, mask_by_page, mask_by_position
from llamaloom.runtime.attention.paged import PagedAttentionBackend
from llamaloom.runtime.attention.row_lists import RowListAttention
from llamaloom_architectures import llama
from tests.checkpoints import relative_error
from tests.models import PATHS, loaded, rewritten, run
from tests.reference import attention
from tests.runtime.test_scheduler import Invented, planned

VOCABULARY, HEADS, KV_HEADS = 512, 8, 2
GGML_PATHS = [name for name in PATHS if name.startswith("ggml")]
LAYERS = {
    "plain": {},
    "window": {"window": 37},
    "window in the main pool": {"window": 70},
    "sinks and a cap": {"soft_cap": 0.7},
    "alibi": {"alibi": 8.0},
    "latent": {"head_size": 64, "value_size": 32, "latent": True},
}


class Bare(nn.Model):
    """Its logits start with the attention of its embeddings."""

    config_type = nn.DecoderConfig

    def __init__(self, config, *, case):
        super().__init__(config)
        self.attention = layer = nn.Attention(HEADS, KV_HEADS, **{"head_size": 32} | LAYERS[case])
        self.q = nn.Embedding(VOCABULARY, HEADS * layer.head_size)
        self.k = nn.Embedding(VOCABULARY, KV_HEADS * layer.head_size)
        self.v = nn.Embedding(VOCABULARY, KV_HEADS * layer.value_size)
        self.rest = nn.Embedding(VOCABULARY, 192)
        self.sinks = nn.Sinks(HEADS) if "sinks" in case else None

    def __call__(self, batch):
        layer, values = self.attention, self.v(batch.tokens)
        q, k = (table(batch.tokens).split_heads(layer.head_size) for table in (self.q, self.k))
        v = None if layer.latent else values.split_heads(layer.value_size)
        return nn.join(layer(q, k, v, sinks=self.sinks), nn.join(values, self.rest(batch.tokens)))


@pytest.fixture
def bare(small_file, tmp_path, monkeypatch):
    """From a case of `LAYERS` to its file, and numpy's attention for a text."""

    def make(case):
        init = functools.partialmethod(Bare.__init__, case=case)
        monkeypatch.setattr(llama, "Model", type("Model", (Bare,), {"__init__": init}))
        layer = nn.Attention(HEADS, KV_HEADS, **{"head_size": 32} | LAYERS[case])
        widths = {
            "q": HEADS * layer.head_size,
            "k": KV_HEADS * layer.head_size,
            "v": 64,
            "rest": 192,
        }
        normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
        tables = {name: normal((VOCABULARY, width)) for name, width in widths.items()}
        tables |= {"sinks": normal(HEADS)} if "sinks" in case else {}
        names = dict.fromkeys(tensor.name for tensor in gguf.GGUFReader(small_file).tensors)
        tensors = names | {f"{name}.weight": table for name, table in tables.items()}

        @functools.cache
        def expected(text):
            text = list(text)
            q, k = (tables[name][text].reshape(len(text), -1, layer.head_size) for name in "qk")
            v = k[..., :32] if layer.latent else tables["v"][text].reshape(len(text), -1, 32)
            return attention(layer, q, k, v, tables.get("sinks"))

        return rewritten(small_file, tmp_path / "bare.gguf", tensors=tensors), expected

    return make


def run_random_batches(runner, seed):
    """Each text that a sequence had, with the results of its last tokens. Also each graph's key."""
    choose, pages, keys = random.Random(seed), runner.pages, []
    build = runner._compiler.step
    runner._compiler.step = lambda key: keys.append(key) or build(key)
    texts, found, ended = {s: [] for s in range(4)}, {s: [] for s in range(4)}, []
    for number in range(24):
        if number % 8 == 7:  # One sequence ends, and goes on as a copy of another.
            source, target = choose.sample(range(4), 2)
            ended.append((texts[target], found[target]))
            pages.adopt(target, pages.prefix(source))
            texts[target], found[target] = list(texts[source]), []
        sizes = choose.choice([[1], [3], [1, 1, 2, 45], [1, 20, 90]])
        members = choose.sample(range(4), choose.randint(1, 4))
        owners = [s for s in members for _ in range(choose.choice(sizes))]
        if number % 6 == 5:
            choose.shuffle(owners)
        tokens, positions = [choose.randrange(VOCABULARY) for _ in owners], []
        for sequence, token in zip(owners, tokens, strict=True):
            positions.append(len(texts[sequence]))
            texts[sequence].append(token)
        rows = runner.run(Batch(tokens, positions, owners, range(len(owners))))
        for sequence, row in zip(owners, rows, strict=True):
            found[sequence].append(row[: HEADS * 32])
    ended += zip(texts.values(), found.values(), strict=True)
    return [(text, np.array(rows)) for text, rows in ended if rows], keys


@pytest.mark.parametrize("case", LAYERS)
def test_any_batch_gives_numpys_attention(bare, case, monkeypatch):
    monkeypatch.setattr(row_lists, "_MAX_MERGED", 2000)
    path, expected = bare(case)
    for name in GGML_PATHS:
        with loaded(path, n_ctx=2048, swa_full="main pool" in case, **PATHS[name]) as model:
            results, keys = run_random_batches(model.runner, seed=len(case))
        for text, rows in results:
            assert relative_error(rows, expected(tuple(text))[-len(rows) :]) < 0.01, name
        groups = [extent.groups for key in keys for extent in key.extents]
        if name == "ggml flash":
            assert max(map(len, groups)) > 1
            assert any(one.count > 1 for each in groups for one in each)
        else:
            assert not any(groups)


@pytest.mark.parametrize("path", ["own kernels", *GGML_PATHS])
@pytest.mark.parametrize(
    ("kind", "limit"), [("f16", 0.01), ("bf16", 0.02), ("q8_0", 0.03), ("q5_1", 0.12)]
)
def test_a_latent_cache_holds_only_keys(bare, path, kind, limit):
    file, expected = bare("latent")
    with loaded(file, n_ctx=2048, cache_type_k=kind, **PATHS[path]) as model:
        results, _ = run_random_batches(model.runner, seed=1)
        plan = model.runner.plan
    keys = TYPES_BY_NAME[kind.upper()].nbytes((2048, 2 * 64))
    paged = isinstance(plan.kv_cache.attention, PagedAttentionBackend)
    scales = 2048 * 2 * 2 if paged and kind == "f16" else 0
    assert plan.usage()[plan.cpu].kv_cache == keys + scales
    for text, rows in results[:2]:
        assert relative_error(rows, expected(tuple(text))[-len(rows) :]) < limit


def test_decoding_several_sequences_keeps_its_graph_and_moves_no_page(small_file):
    with loaded(small_file, n_ctx=4096, **PATHS["ggml flash"]) as model:
        runner, keys = model.runner, []
        runner.pages.extend({9: 3000})
        for sequence, length in enumerate([5, 40, 100]):
            run(model, [7] * length, sequence=sequence)
        runner.pages.truncate(9, 0)
        build = runner._compiler.step
        runner._compiler.step = lambda key: keys.append(key) or build(key)
        for _ in range(40):
            lengths = [runner.pages.length(sequence) for sequence in range(3)]
            runner.run(Batch([7, 8, 9], lengths, range(3), range(3)))
        assert runner._page_map.physical(runner.pages.pages(0)) == runner.pages.pages(0)
    assert [key.extents for key in keys] == [(Extent(4096, (Slices(3, 1, 256),)),)]


@pytest.mark.parametrize(
    ("lists", "traits", "options", "expected"),
    [
        (True, {}, {}, RowListAttention),
        (False, {}, {}, FlashAttention),
        (True, {}, {"kv_rows": False}, FlashAttention),
        (True, {"remote": True}, {}, FlashAttention),  # It cannot be asked.
    ],
)
def test_a_device_gets_row_lists_if_it_has_them(
    small_file, monkeypatch, lists, traits, options, expected
):
    monkeypatch.setattr(Invented, "runs", lambda _, node: lists or not node.src[5])
    assert type(planned(small_file, [90], traits=traits, **options).kv_cache.attention) is expected


def test_a_gpu_gets_flash_attention_on_heads_of_576_only_if_they_are_latent(bare, monkeypatch):
    for latent, expected in (True, RowListAttention), (False, PlainAttention):
        monkeypatch.setitem(LAYERS, "wide", {"head_size": 576, "value_size": 32, "latent": latent})
        assert type(planned(bare("wide")[0], [900]).kv_cache.attention) is expected


def test_a_type_for_latent_values_is_said_to_have_no_effect(bare):
    [warning] = planned(bare("latent")[0], [90], cache_type_v="q8_0").notes.warnings
    assert "-ctv q8_0 has no effect" in warning


@pytest.mark.parametrize("latent", [True, False])
def test_only_a_latent_layer_goes_without_values(latent):
    k = nn.Tensor(nn.Operation("given"), (), (3, 1, 32))
    with pytest.raises(PluginError, match="latent"):
        nn.Attention(2, 1, 32, latent=latent).remember(k, k if latent else None)


def prepared(table, counts, **fields):
    owners = [sequence for sequence, count in counts.items() for _ in range(count)]
    positions = [table.length(s) + n for s, count in counts.items() for n in range(count)]
    return PreparedBatch(Batch([0] * len(owners), positions, owners, [], **fields), table)


def test_a_prompt_does_not_read_the_cells_of_those_that_decode():
    table = PageTable(1 << 13)
    table.extend(dict.fromkeys(range(8), 8000) | {8: 500})
    step = prepared(table, dict.fromkeys(range(8), 1) | {8: 504})
    backend = RowListAttention(F16, F16)
    assert backend.extent(step, 0, 1 << 17).groups == ((8, 1, 8192), (1, 504, 1024))
    assert backend.extent(step, 1024, 1 << 17).groups == ((8, 1, 1024), (1, 504, 1024))


@pytest.mark.parametrize("seed", range(20))
def test_no_step_needs_more_than_the_largest_extent(seed):
    """Sequences share a long prefix, so that their own lists would name the pool many times."""
    choose, cells, backend = random.Random(seed), 1 << 14, RowListAttention(F16, F16)
    table = PageTable(cells // 16)
    table.extend({0: choose.randrange(1, 14000)})
    for sequence in range(1, 16):
        table.adopt(sequence, table.prefix(0))
    step = prepared(table, {s: choose.choice([1, 1, 1, 1 + seed % 3 * 40]) for s in range(16)})

    def needs(groups):
        """The mask's size, and the cells that two nodes at a time list."""
        listed = sorted(one.count * one.length for one in groups)
        return np.array([sum(map(np.prod, groups)), sum(listed[-2:])])

    groups = backend.extent(step, 0, cells).groups
    assert sum(one.count * one.tokens for one in groups) == len(step.tokens)
    assert all(needs(groups) <= needs(backend.largest_extent(len(step.tokens), 16, cells).groups))


@pytest.mark.parametrize("sees", [None, "source", "target"])
def test_masks_are_what_their_rules_say_of_each_cell(sees):
    table = PageTable(32)
    for _ in range(3):
        table.extend({0: 23, 1: 16, 2: 30})
    image = Embedded(5, np.zeros((20, 1), np.float32), bidirectional=True)
    step = prepared(table, {0: 1, 1: 40, 2: 3}, embedded=[image], sources=[35] * 44)
    spans = [(0, table.length(sequence)) for sequence in range(3)]
    for causal, window, sloped in itertools.product([True, False], [0, 1, 21], [False, True]):
        rule = MaskRule(causal, window, sees, sloped)
        by_page = mask_by_page(step, rule, step.members, 512).view(np.float16)
        by_position = mask_by_position(step, rule, step.members, spans, 512).view(np.float16)
        for _, rows, pages in step.members:
            held = np.arange(step.positions[rows[-1]] + 1)
            for row in rows:
                own = step.positions[row]
                seen = (held <= (step.positions[24] if 5 <= row < 25 else own)) | (not causal)
                seen = {None: seen, "source": held < 35, "target": seen & (held >= 35)}[sees]
                visible = held[seen & (abs(held - own) < (window or 512))]
                cells = np.array(pages)[visible // 16] * 16 + visible % 16
                for mask, columns in (by_page, cells), (by_position, visible):
                    expected = np.full(512, -np.inf)
                    expected[columns] = -abs(visible - own) if sloped else 0
                    np.testing.assert_array_equal(mask[row], expected)
