"""Adapters, control vectors and lookup caches, against llama.cpp's programs."""

import numpy as np
import pytest

from llamaloom import tools
from llamaloom.cli import main
from llamaloom.modelfile.directions import read_directions
from llamaloom.modelfile.ngrams import read_ngrams
from tests.adapters import make_peft_adapter, read_tensors
from tests.architectures.families import prepared
from tests.checkpoints import VOCAB_SIZE, relative_error
from tests.tools.test_beside_llama_cpp import figure, peer
from tests.tools.test_steering import NEGATIVE, POSITIVE

pytestmark = pytest.mark.llama_tools

TABLES = {"target_modules": ["embed_tokens", "lm_head", "k_proj"], "use_rslora": True}
EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def divergence(text_file, reference, *arguments):
    """Of what llama.cpp runs with these arguments, from our run of the reference."""
    logits = reference.with_suffix(".kld")
    common = "-c", 64, "-b", 64, "--kl-divergence-base", logits
    assert main(list(map(str, ["perplexity", "-m", reference, "-f", text_file, *common]))) == 0
    said = peer("perplexity", *arguments, *common, "--kl-divergence", "-t", 1)
    return figure(r"Mean +KLD: *-?", said)


@pytest.mark.parametrize(
    ("family", "quant", "settings"),
    [
        ("llama", "F32", {}),
        ("llama", "Q8_0", {}),
        ("llama", "F16", TABLES),
        ("mixtral", "F32", EXPERTS),
    ],
)
def test_llama_cpp_runs_an_adapter_as_we_merge_it(tmp_path, text_file, family, quant, settings):
    model, base = prepared(family, tmp_path)
    make_peft_adapter(model, folder := tmp_path / "peft", **settings)
    [adapter] = tools.convert_adapter(folder, None, quant, base=tmp_path / "checkpoint").files
    [merged] = tools.merge_lora(base, adapter, tmp_path).files
    assert divergence(text_file, merged, "-m", base, "--lora", adapter) < 0.002
    assert divergence(text_file, merged, "-m", base) > 0.02


def test_a_merged_model_is_llama_export_loras(tiny_folder, tiny_file, tmp_path, out):
    make_peft_adapter(tiny_folder, tmp_path / "peft")
    [adapter] = tools.convert_adapter(tmp_path / "peft").files
    [small] = tools.quantize(tiny_file, tmp_path / "small.gguf", "Q8_0").files
    peer("export-lora", "-m", small, "--lora-scaled", f"{adapter}:0.7", "-o", out, "-t", 1)
    ours = read_tensors(tools.merge_lora(small, [(adapter, 0.7)], tmp_path).files[0])
    for name, values in read_tensors(out).items():
        assert relative_error(ours[name], values) < 1e-4, name


def test_a_control_vector_is_llama_cvector_generators(tmp_path, text_file, out):
    _, base = prepared("smollm3", tmp_path)
    files = tmp_path / "positive.txt", tmp_path / "negative.txt"
    for file, prompts in zip(files, (POSITIVE, NEGATIVE), strict=True):
        file.write_text("\n".join(prompt.replace("\n", r"\n") for prompt in prompts))
    given = "--positive-file", files[0], "--negative-file", files[1], "--method", "mean"
    peer("cvector-generator", "-m", base, *given, "-o", out, "-t", 1)
    [path] = tools.control_vector(base, POSITIVE, NEGATIVE, tmp_path, method="mean").files
    ours, theirs = (read_directions(one, layers=4, width=128)[1:] for one in (path, out))
    assert relative_error(ours, theirs) < 0.01
    assert divergence(text_file, base, "-m", base, "--control-vector-scaled", f"{path}:5") > 0.02


def test_a_lookup_cache_is_llama_lookup_creates(tiny_file, text_file, tmp_path, out):
    peer("lookup-create", "-m", tiny_file, "-f", text_file, "-lcs", out, "-t", 1)
    ours = tools.lookup_create(tiny_file, text_file, tmp_path / "ours.bin").path
    peer("lookup-merge", ours, copy := tmp_path / "copy.bin")
    tables = [dict(read_ngrams(path, vocab_size=VOCAB_SIZE)) for path in (out, ours, copy)]
    assert tables[0] == tables[1] == tables[2]
    assert np.array_equal(*(np.sort(np.fromfile(path, np.int32)) for path in (out, ours)))
