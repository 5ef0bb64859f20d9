"""Tables that stay on disk, in a model's own file or in one of their own."""

import numpy as np
import pytest

from llamaloom import Engine, cli
from llamaloom.errors import InputError, ModelFileError
from tests.adapters import read_tensors
from tests.architectures.families import prepared
from tests.architectures.llama_cpp_converter import their_file
from tests.models import loaded, logits_of, random_tokens, rewritten

TABLE, TOKENS = "per_layer_token_embd.weight", random_tokens(20)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return prepared("gemma4", tmp_path_factory.mktemp("tables"))[1]


def test_a_mapped_table_is_not_counted_as_memory(whole):
    sizes = {}
    for mapped in True, False:
        with loaded(whole, use_mmap=mapped) as model:
            [used] = model.runner.plan.usage().values()
            sizes[mapped], table = used.weights, model.file.tensors[TABLE].nbytes
    assert sizes[False] - sizes[True] == table
    assert np.array_equal(*(logits_of(whole, TOKENS, use_mmap=mapped) for mapped in sizes))


def test_llama_cpps_table_in_a_file_of_its_own_joins_or_replaces_the_models(whole):
    table = their_file(whole.with_name("checkpoint"), whole, ple_only=True)
    without = rewritten(whole, whole.with_name("without.gguf"), tensors={TABLE: None})
    zeros = {TABLE: np.zeros((320, 128), np.float32)}
    blank, expected = (
        rewritten(whole, whole.with_name("b.gguf"), tensors=zeros),
        logits_of(whole, TOKENS),
    )
    assert not np.allclose(logits_of(blank, TOKENS), expected, atol=0.01)
    for model in without, blank:
        assert np.array_equal(logits_of(model, TOKENS, shards=table), expected)
    with pytest.raises(ModelFileError, match=f"{TABLE} is missing"):
        logits_of(without, TOKENS)
    with pytest.raises(ModelFileError, match="which the model has already"):
        logits_of(without, TOKENS, shards=[blank])
    with pytest.raises(InputError, match="part of the model already"):
        logits_of(without, TOKENS, shards=f"{table},{table}")


def test_a_flag_and_a_toml_file_name_the_shards(whole, capsys):
    table = {name: None for name in read_tensors(whole) if name != TABLE}
    rewritten(whole, whole.with_name("table.gguf"), tensors=table)
    rewritten(whole, whole.with_name("rest.gguf"), tensors={TABLE: None})
    config = whole.with_name("models.toml")
    config.write_text('version = 1\n[models.a]\nsource = "rest.gguf"\nshards = "table.gguf"\n')
    with Engine.from_config(config, "a") as engine:
        assert engine.generate(TOKENS, max_tokens=1).tokens
    flags = str(whole.with_name("rest.gguf")), "--ple", str(whole.with_name("table.gguf"))
    assert cli.main(["inspect", *flags, "--plan", "--mmap"]) == 0
    assert "on disk" in capsys.readouterr().out
