"""Against llama.cpp's programs, from the folder LLAMALOOM_LLAMA_TOOLS or the path."""

import dataclasses
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from benchmarks.random_models import Sizes, write_random_llama, write_random_model
from llamaloom import tools
from llamaloom.convert.quantize.imatrix import read_importance
from llamaloom.convert.quantize.quant_types import QUANTS
from tests.convert.helpers import Converted
from tests.tools import TEXT, types_of

pytestmark = pytest.mark.llama_tools

BASE = Sizes(layers=17, width=256, hidden=256, heads=4, kv_heads=4, vocabulary=288)
SHAPES = {
    "plain": BASE,
    "grouped": dataclasses.replace(BASE, kv_heads=1),
    "odd": dataclasses.replace(BASE, width=320, heads=5, kv_heads=5, hidden=272),
    "4 experts": dataclasses.replace(BASE, experts=4),
    "8 experts": dataclasses.replace(BASE, experts=8),
    "70B": dataclasses.replace(BASE, layers=80, kv_heads=1),
}


def peer(name, *arguments):
    program = shutil.which(f"llama-{name}", path=os.environ.get("LLAMALOOM_LLAMA_TOOLS"))
    assert program, f"llama-{name} is neither in LLAMALOOM_LLAMA_TOOLS nor on the path"
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, errors="replace", text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout + done.stderr


def figure(label, said):
    return float(re.search(label + r"\s*([\d.]+)", said)[1])


def peers_types(*arguments):
    """A line of a dry run has the old type, and the new one in brackets if it differs."""
    lines = re.findall(
        r"\] (\S+) +- \[.*type = +(\w+),.*?(?:\((\w+)\))?$",
        peer("quantize", "--dry-run", *arguments),
        re.M,
    )
    return {name: (new or old).upper() for name, old, new in lines}


@pytest.mark.filterwarnings("ignore::llamaloom.errors.LlamaloomWarning")
@pytest.mark.parametrize("shape", [*SHAPES, "falcon", "tied"])
def test_every_tensor_has_llama_quantizes_type(tmp_path, shape):
    path, matrix = tmp_path / "model.gguf", tmp_path / "imatrix.gguf"
    if shape in SHAPES:
        write_random_llama(path, SHAPES[shape], "F16")
    else:
        settings = {"vocab_size": 288, "layers": 17, "width": 256, "hidden_width": 512, "heads": 4}
        settings |= {"kv_heads": 1, "context_length": 64, "epsilon": 1e-5}
        family = "llama" if shape == "tied" else shape
        write_random_model(path, family, settings, "F16", tied=shape == "tied")
    tools.imatrix(path, text=TEXT, output=matrix, n_ctx=64, chunks=1)
    # llama-quantize has no fallback from Q1_0, and does not write F8_E4M3.
    for quant in (
        name for name in QUANTS if (name, shape) != ("Q1_0", "odd") and name != "F8_E4M3"
    ):
        for guide in matrix, None:
            ours = tools.quantize(path, quant=quant, imatrix=guide, dry_run=True)
            theirs = peers_types(*["--imatrix", guide] * bool(guide), path, quant)
            assert types_of(ours) == theirs, (quant, guide)


@pytest.mark.parametrize("form", ["gguf", "dat"])
@pytest.mark.parametrize("name", ["small_file", "experts_file"])
def test_importance_matrices_work_in_both_directions(request, text_file, tmp_path, name, form):
    model = request.getfixturevalue(name)
    ours, theirs = tmp_path / f"ours.{form}", tmp_path / f"theirs.{form}"
    tools.imatrix(model, text_file, ours)
    peer("imatrix", "-m", model, "-f", text_file, "-o", theirs, "--output-format", form, "-c", 512)
    found, expected = read_importance(ours), read_importance(theirs)
    assert (set(found.entries), found.chunks) == (set(expected.entries), expected.chunks)
    for key, entry in expected.entries.items():
        distance = np.linalg.norm(found.entries[key].means - entry.means)
        assert distance < 0.02 * np.linalg.norm(entry.means), key
    for matrix in ours, theirs:
        tools.quantize(model, tmp_path / "a.gguf", "Q4_K_M", imatrix=matrix)
        peer("quantize", "--imatrix", matrix, model, tmp_path / "b.gguf", "Q4_K_M")
        a, b = Converted(tmp_path / "a.gguf"), Converted(tmp_path / "b.gguf")
        for key in b.tensors:  # Compilers round differently, which changes a few blocks.
            assert np.mean(a.values(key) == b.values(key)) > 0.97, key


def test_perplexity_and_saved_logits_work_in_both_directions(smollm_f16, tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT, "utf-8")
    ours, theirs, small = (tmp_path / name for name in ("ours", "theirs", "small.gguf"))
    tools.quantize(smollm_f16, small, "Q4_0")
    result = tools.perplexity(smollm_f16, text, n_ctx=128, save_logits=ours)
    said = peer(
        "perplexity", "-m", smollm_f16, "-f", text, "-c", 128, "--kl-divergence-base", theirs
    )
    assert result.perplexity == pytest.approx(figure("PPL =", said), 0.005)
    assert result.error == pytest.approx(figure(r"\+/-", said), 0.005)
    said = peer(
        "perplexity", "-m", small, "-c", 128, "--kl-divergence", "--kl-divergence-base", ours
    )
    found = tools.perplexity(small, base_logits=theirs).divergence
    assert found.mean == pytest.approx(figure("Mean +KLD:", said), 0.03)
    assert found.same_top == pytest.approx(figure("Same top p:", said) / 100, abs=0.03)


def test_shards_work_in_both_directions(small_file, tmp_path):
    ours = tools.split(small_file, tmp_path / "ours", split_max_tensors=16).files
    peer("gguf-split", "--split-max-tensors", 16, small_file, tmp_path / "theirs")
    theirs = sorted(tmp_path.glob("theirs*"))
    assert [path.read_bytes() for path in ours] == [path.read_bytes() for path in theirs]
    peer("gguf-split", "--merge", ours[0], merged := tmp_path / "merged.gguf")
    assert tools.inspect(merged).tensors == tools.inspect(small_file).tensors
    assert tools.merge(theirs[0], merged).files[0].read_bytes() == small_file.read_bytes()
