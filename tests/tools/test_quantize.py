import resource
import shutil
import signal
import subprocess

import gguf
import numpy as np
import pytest

from llamaloom import tools
from llamaloom.convert.quantize.quant_types import QUANTS
from llamaloom.convert.quantize.target_size import allocate
from llamaloom.errors import ConversionError, InputError, LlamaloomWarning
from llamaloom.ggml.types import dequantize, quantize
from tests.cli import COMMAND, llamaloom
from tests.convert.helpers import Converted
from tests.models import logits_of, rewritten
from tests.tools import OTHER_TEXT, as_json, types_of

UP, VALUE = "blk.0.ffn_up.weight", "blk.0.attn_v.weight"


# The gguf package cannot open these two. test_q2_0_and_fp8.py has them.
@pytest.mark.parametrize("quant", [name for name in QUANTS if name not in ("Q2_0", "F8_E4M3")])
def test_every_quantization_errs_no_more_than_its_bits_explain(model, matrix, out, quant):
    written = tools.quantize(model, out, quant, imatrix=matrix)
    before, after = Converted(model), Converted(out)
    assert (written.files, written.size) == ([out], out.stat().st_size)
    assert after.types == types_of(written)
    assert (
        after.keys["general.file_type"]
        == gguf.LlamaFileType["ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"]
    )
    assert np.isfinite(logits_of(out, [5, 6, 7])).all()
    if quant == "Q1_0":  # The gguf package cannot decode it.
        return
    for name, tensor in after.tensors.items():
        exact = before.values(name)
        error = np.linalg.norm(after.values(name) - exact) / np.linalg.norm(exact)
        # No code of b bits does better on normal values than 2^-b.
        bits = min(8 * tensor.n_bytes / tensor.n_elements, 10)
        assert error < (0.9 if quant.startswith("TQ") else 2.7 * 2**-bits), name


@pytest.mark.parametrize(
    "kind",
    dict.fromkeys(q.bulk for q in QUANTS.values() if q.bulk.block > 1),
    ids=lambda kind: kind.name,
)
def test_extreme_values_and_weights_give_valid_blocks(kind):
    random = np.random.default_rng(0)
    normal = random.standard_normal((6, 256))
    sparse = normal * (random.random(normal.shape) < 0.02)
    rows = np.concatenate([normal, sparse, np.sign(normal), -np.abs(normal), np.ones_like(normal)])
    rows *= np.tile([0, 1e-40, 1e-20, 1e-7, 1, 1e4], 5)[:, None]
    spread = 10.0 ** random.uniform(-30, 30, 256)
    for weights in np.zeros(256), np.full(256, 1e38), np.full(256, 1e-42), np.eye(256)[7], spread:
        data = quantize(rows.astype(np.float32), kind, weights.astype(np.float32))
        assert np.isfinite(dequantize(data, kind)).all()


def test_weights_of_a_wide_range_keep_their_ratios():
    random, kind = np.random.default_rng(0), QUANTS["Q4_0"].bulk
    rows = random.standard_normal((64, 64), np.float32)
    weights = (2 ** random.uniform(-8, 0, 64)).astype(np.float32)
    faint = weights * np.repeat(np.float32([1, 2**-32]), 32)  # Each block is rounded alone.
    assert np.array_equal(quantize(rows, kind, faint), quantize(rows, kind, weights))


def test_a_matrix_lowers_the_error_where_it_counts(model, matrix, out):
    weights = Converted(matrix).values("blk.0.ffn_down.weight.in_sum2")
    exact, errors = Converted(model).values("blk.0.ffn_down.weight"), []
    for options in {}, {"exclude_weights": ["down"]}, {"include_weights": ["down"]}:
        tools.quantize(model, out, "Q4_0", imatrix=matrix if options else None, **options)
        values = Converted(out).values("blk.0.ffn_down.weight")
        errors.append((weights * (values - exact) ** 2).sum())
    assert errors[0] == errors[1] > errors[2]


def test_threads_change_no_byte(small_file, out):
    tools.quantize(small_file, out, "Q4_K_M", threads=1)
    alone = out.read_bytes()
    tools.quantize(small_file, out, "Q4_K_M", threads=5)
    assert out.read_bytes() == alone


def test_llama_quantizes_arguments_choose_types(model, out, tmp_path):
    (listed := tmp_path / "types.txt").write_text("attn_[qk]=q5_1\r\nATTN_V=f16\r\n", "utf-16")
    flags = "--tensor-type", "attn_q=Q8_0", "--tensor-type-file", listed, "--pure"
    flags += "--output-tensor-type", "bf16", "--token-embedding-type", "q6_k"
    result = as_json("quantize", *flags, "--override-kv", "a.b=int:7", model, out, 15, 1)
    after = Converted(out)
    assert {t["name"]: t["type"] for t in result["tensors"]} == after.types
    expected = {"blk.0.attn_q": "Q8_0", "blk.0.attn_k": "Q5_1", "blk.0.attn_v": "F16"}
    expected |= {"blk.0.ffn_down": "Q4_K", "output": "BF16", "token_embd": "Q6_K"}
    assert {name: after.types[f"{name}.weight"] for name in expected} == expected
    assert after.keys["a.b"] == 7


def test_the_output_tensor_can_be_left(model, out):
    assert (
        types_of(tools.quantize(model, out, "Q4_0", leave_output_tensor=True))["output.weight"]
        == "F16"
    )


def test_a_dry_run_foretells_the_file_and_writes_nothing(model, out):
    foretold = tools.quantize(model, out, "Q3_K_M", dry_run=True)
    assert not list(out.parent.iterdir())
    assert tools.quantize(model, out, "Q3_K_M") == foretold


def test_a_quantized_model_is_taken_only_if_that_is_allowed(model, out):
    tools.quantize(model, first := out.with_name("first.gguf"), "Q8_0")
    with pytest.raises(InputError, match=r"is Q8_0 already.*--allow-requantize"):
        tools.quantize(first, out, "Q4_0")
    assert types_of(tools.quantize(first, out, "Q4_0", allow_requantize=True))[UP] == "Q4_0"
    assert types_of(tools.quantize(first, out, "copy"))[UP] == "Q8_0"


def test_shards_can_be_kept(model, out):
    shards = tools.split(model, out.with_name("in"), split_max_tensors=5).files
    written = tools.quantize(shards[0], out, "Q8_0", keep_split=True)
    assert [len(Converted(path).tensors) for path in written.files] == [5, 5, 2]
    tools.quantize(model, out, "Q8_0")
    np.testing.assert_array_equal(logits_of(written.files[0], [5, 6]), logits_of(out, [5, 6]))


def test_a_pattern_that_names_nothing_is_warned_of(model, out):
    with pytest.warns(LlamaloomWarning, match="'atn_v' has no effect"):
        tools.quantize(model, out, "Q4_0", tensor_types={"atn_v": "Q8_0"})


@pytest.mark.parametrize("size", [210_000, 270_000, 370_000])
def test_a_target_size_is_nearly_filled_and_never_passed(model, matrix, out, size):
    tools.quantize(model, out, target_size=size, imatrix=matrix, tensor_types={"attn_v": "Q8_0"})
    assert 0.97 * size < out.stat().st_size <= size
    assert Converted(out).types[VALUE] == "Q8_0"
    assert tools.perplexity(out, text=OTHER_TEXT, n_ctx=64, base=model).divergence.mean < 1


def test_the_allocation_is_near_the_best_of_all():
    random = np.random.default_rng(0)
    for _ in range(30):
        sizes = np.sort(random.integers(10, 40, (6, 4)))
        costs = random.uniform(1, 3, (6, 1)) * 2.0 ** (-sizes / 10)
        budget = random.integers(sizes[:, 0].sum(), sizes[:, -1].sum())
        every = np.indices([4] * 6).reshape(6, -1).T
        total, cost = (table[np.arange(6), every].sum(1) for table in (sizes, costs))
        chosen = np.arange(6), allocate(sizes, costs, budget)
        assert sizes[chosen].sum() <= budget
        assert costs[chosen].sum() < 1.15 * cost[total <= budget].min()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(
            ({"quant": q.name}, "needs an importance matrix")
            for q in QUANTS.values()
            if q.needs_matrix
        ),
        ({"quant": "Q4_KM"}, "Did you mean"),
        ({}, "either a quantization"),
        ({"target_size": "1M"}, "need an importance matrix"),
        ({"target_size": "lots"}, "is not a size"),
        ({"quant": "Q4_0", "tensor_types": {"(": "Q8_0"}}, "no regular expression"),
        ({"quant": "Q4_0", "tensor_types": {"up": "Q4_K_M"}}, "not a type for one tensor"),
        ({"quant": "Q4_0", "threads": -1}, "threads is -1"),
        ({"quant": "Q4_0", "pur": True}, "pur is not an option"),
        ({"quant": "Q4_0", "metadata": {"llama.block_count": "two"}}, "its type is int"),
    ],
)
def test_a_bad_request_is_explained(model, out, arguments, message):
    with pytest.raises(InputError, match=message):
        tools.quantize(model, out, **arguments)
    assert not list(out.parent.iterdir())


def test_too_small_a_target_names_the_least(model, matrix, out):
    with pytest.raises(InputError, match=r"smallest mix takes 0\.1 MB"):
        tools.quantize(model, out, target_size="10K", imatrix=matrix)


def test_another_models_matrix_is_refused(small_file, matrix, out):
    with pytest.raises(InputError, match=r"another model: blk\.0\.ffn_down\.weight has 256"):
        tools.quantize(small_file, out, "Q4_0", imatrix=matrix)


def test_a_damaged_weight_is_named(model, out):
    values = Converted(model).values(UP).astype(np.float32)
    values[200, 3] = np.nan
    damaged = rewritten(model, out.parent.with_name("nan.gguf"), tensors={UP: values})
    with pytest.raises(ConversionError, match=f"{UP} in .* holds NaN"):
        tools.quantize(damaged, out, "Q4_K_M")
    assert not list(out.parent.iterdir())


def test_no_input_is_written_over_under_any_name(model, matrix, out):
    source, guide = shutil.copy(model, out.parent), shutil.copy(matrix, out.parent)
    out.symlink_to(source)
    for output in source, out, guide:
        for dry_run in False, True:
            with pytest.raises(InputError, match="is an input"):
                tools.quantize(source, output, "Q4_0", imatrix=guide, dry_run=dry_run)
    assert out.read_bytes() == model.read_bytes()


def test_a_full_disk_leaves_the_old_output(small_file, out):
    out.write_bytes(b"GGUF old")
    done = subprocess.run(
        [*COMMAND, "quantize", small_file, out, "Q8_0"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "no room on the disk" in done.stderr
    assert [path.read_bytes() for path in out.parent.iterdir()] == [b"GGUF old"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interruption_leaves_nothing(experts_file, out, stop):
    command = [*COMMAND, "quantize", experts_file, out, "IQ3_S", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
        assert b"Quantizing" in child.stderr.read(11)
        child.send_signal(stop)
        assert b"Traceback" not in child.stderr.read()
    assert child.returncode == 128 + stop
    assert not list(out.parent.iterdir())


def test_what_llama_quantize_can_do_beyond_us_is_refused(model, out):
    done = llamaloom("quantize", "--prune-layers", 0, model, out, "Q4_0")
    assert (done.returncode, "--prune-layers is not supported" in done.stderr) == (1, True)


def test_a_tied_output_is_not_left_as_in_llama_quantize(model, out):
    tied = rewritten(model, out.with_name("tied.gguf"), tensors={"output.weight": None})
    with pytest.warns(LlamaloomWarning, match="output is its embedding"):
        written = tools.quantize(tied, out, "Q4_0", leave_output_tensor=True)
    assert types_of(written)["token_embd.weight"] == "Q6_K"


def test_a_target_size_gives_unguided_tensors_no_type_that_needs_a_matrix(model, matrix, out):
    options = {"imatrix": matrix, "exclude_weights": ["ffn"]}
    written = tools.quantize(model, out, target_size="225K", **options)
    assert written.size <= 225_000
    assert types_of(written)[UP] in ("Q2_K", "Q3_K", "IQ3_S")


def test_a_boundless_target_size_changes_no_type(model, matrix, out):
    written = tools.quantize(model, out, target_size="99999999999999T", imatrix=matrix)
    assert set(types_of(written).values()) == {"F16", "F32"}


def test_a_matrix_is_no_model(matrix, out):
    with pytest.raises(InputError, match="holds no weights"):
        tools.quantize(matrix, out, "Q4_0")
