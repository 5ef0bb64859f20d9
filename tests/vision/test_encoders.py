import copy
import dataclasses
import json
import shutil

import gguf
import numpy as np
import pytest

from llamaloom import Engine, nn
from llamaloom.cli import main
from llamaloom.config.options import LoadOptions
from llamaloom.errors import (
    ComputeError,
    ConversionError,
    InputError,
    ModelFileError,
    PluginError,
    UnsupportedError,
)
from llamaloom.ggml.executor import AbortFlag
from llamaloom.modelfile import ModelFile
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.base_runner import Cancelled
from llamaloom.runtime.graph.vision_compiler import VisionCompiler
from llamaloom.runtime.ops import vision
from llamaloom.runtime.planning.devices import open_machine
from llamaloom.runtime.planning.memory_estimate import measure
from llamaloom.tools.commands.convert import convert
from tests.introspection import allocated
from tests.vision.checkpoints import A_FEW, FAMILIES, WIDTH, features
from tests.vision.encoding import as_released, distance, encoded, opened, picture, tiny
from tests.workers import worker

# Keys and values are F16 in attention, and so is ggml's table of GELU.
CLOSE = 2e-3
SIZES = [(131, 77), (50, 203), (64, 64), (1, 1), (9, 5), (400, 3), (97, 96)]
IMAGE = picture(131, 77)
a_few_families = pytest.mark.parametrize("family", A_FEW)


def expected(family, image=IMAGE):
    return features(tiny(family).model, tiny(family).processor, image)[0]


def rewritten(family, path, *, keys=None, change=None):
    """A copy by gguf's own writer. A key of None is left out, and `change` edits the tensors."""
    with ModelFile(tiny(family).mmproj) as file:
        metadata = file.metadata | (keys or {})
        tensors = {
            n: file.read(t).view(np.float32).reshape(t.shape) for n, t in file.tensors.items()
        }
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"))
    for key, value in metadata.items():
        if (value := value.tolist() if isinstance(value, np.ndarray) else value) is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (change(tensors) if change else tensors).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(family, folder, file, change):
    shutil.copytree(tiny(family).folder, folder)
    change(content := json.loads((folder / file).read_text()))
    (folder / file).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_and_layouts_are_those_of_transformers(family):
    _, mmproj, model, processor = tiny(family)
    prompt = processor.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])
    with opened(mmproj) as projector:
        encoder, wanted = projector.encoder, FAMILIES[family]
        assert (encoder.config.output_width, encoder.depth) == (WIDTH, wanted.depth)
        assert (encoder.bidirectional, encoder.spatial) == (wanted.bidirectional, wanted.spatial)
        for size in SIZES:
            embeddings, text = features(model, processor, image := picture(*size))
            layout = "".join(
                part if isinstance(part, str) else wanted.pad * part.rows * part.columns
                for part in projector.lay_out(*size)
            )
            assert prompt.replace(projector.encoder.placeholders[0], layout) == text, size
            assert distance(encoded(projector, image), embeddings) < CLOSE, size


@pytest.mark.parametrize("family", [*A_FEW, "qwen25vl"])
@pytest.mark.parametrize("options", [{"kernels": False}, {"flash_attn": False}], ids=str)
def test_the_plain_paths_agree(family, options, monkeypatch):
    monkeypatch.setattr(vision, "_SCORES_PER_RUN", 1000)
    with opened(tiny(family).mmproj, options=options | {"n_threads": 2}) as projector:
        assert distance(encoded(projector, IMAGE), expected(family)) < CLOSE


@a_few_families
@pytest.mark.parametrize(("quant", "within"), [("F16", 3e-3), ("Q8_0", 5e-2)])
def test_smaller_types_stay_near(family, quant, within, tmp_path):
    convert(as_released(family, tmp_path / family), tmp_path, quant, mmproj=True)
    with opened(tmp_path / f"mmproj-{family}-{quant}.gguf") as projector:
        assert distance(encoded(projector, IMAGE), expected(family)) < within


def test_encoders_run_on_a_gpu_that_the_model_has_open():
    with worker("--device", "CPU", "--mem", 500) as remote:
        options = {"rpc": remote.address}
        machine = open_machine(installed_plugins(), LoadOptions(**options))
        for family in A_FEW:
            with opened(tiny(family).mmproj, options=options, machine=machine) as projector:
                assert projector.plan.devices[0].name == "RPC0"
                assert distance(encoded(projector, IMAGE), expected(family)) < CLOSE
        with opened(tiny("llava").mmproj, machine=machine, mmproj_offload=False) as projector:
            assert not projector.plan.uses_gpus
        machine.close()


@a_few_families
@pytest.mark.parametrize("kernels", [True, False])
def test_the_estimated_memory_is_what_the_largest_tile_takes(family, kernels):
    limit = {"image_max_tokens": 64} if family == "qwen3vl" else {}
    with opened(tiny(family).mmproj, kernels=kernels, **limit) as projector:
        sizes, _ = measure(projector.definition, projector.machine, projector.plan, VisionCompiler)
        [estimated] = dataclasses.replace(projector.plan, compute_buffers=sizes).usage().values()
        projector.encode(picture(600, 600), 0)
        [taken] = allocated(projector).values()
    assert estimated.compute_buffers == taken.compute_buffers > 0
    assert estimated.weights == pytest.approx(taken.weights, rel=0.05)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("idefics3", {"do_image_splitting": False}),
        ("idefics3", {"size": {"longest_edge": 32}}),
        ("idefics3", {"size": {"longest_edge": 75}, "resample": 3}),
        ("llava", {"do_pad": True}),
    ],
    ids=str,
)
def test_the_settings_of_a_processor_count(family, settings, tmp_path):
    import transformers

    folder = edited(
        family,
        tmp_path / "c",
        "processor_config.json",
        lambda c: c["image_processor"].update(settings),
    )
    processor = copy.copy(tiny(family).processor)
    kind = getattr(transformers, f"{family.capitalize()}ImageProcessorPil")
    processor.image_processor = kind(**processor.image_processor.to_dict() | settings)
    convert(folder, tmp_path / "m.gguf", "F32", mmproj=True)
    with opened(tmp_path / "m.gguf") as projector:
        wanted, _ = features(tiny(family).model, processor, IMAGE)
        assert distance(encoded(projector, IMAGE), wanted) < CLOSE


@pytest.mark.parametrize(("least", "most"), [(0, 0), (0, 2), (100, 0), (10, 20)])
def test_limits_on_tokens_resize_as_transformers_does(least, most):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    limits = 64 * (least or min(4, most or 4)), 64 * (most or max(48, least))
    sizes = np.random.default_rng(0).integers(1, 200, (300, 2)).tolist()
    with opened(tiny("qwen3vl").mmproj, image_min_tokens=least, image_max_tokens=most) as projector:
        for width, height in [*sizes, (200, 1), (4000, 20)]:
            _, tile, _ = projector.lay_out(width, height)
            assert (8 * tile.rows, 8 * tile.columns) == smart_resize(height, width, 8, *limits)
            assert tile.rows * tile.columns <= projector.encoder.most_tokens


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(UnsupportedError, match="--image-max-tokens"):
        opened(tiny("gemma3").mmproj, image_max_tokens=9)
    with pytest.raises(InputError, match="in this order"):
        opened(tiny("qwen3vl").mmproj, image_min_tokens=10, image_max_tokens=9)
    with opened(tiny("llava").mmproj) as projector, pytest.raises(InputError, match="too narrow"):
        projector.lay_out(1, 201)
    with pytest.raises(InputError, match="closed"):
        projector.encode(IMAGE, 0)


def test_the_identity_tells_weights_and_settings_apart(tmp_path):
    def identity(path, **settings):
        with opened(path, **settings) as projector:
            return projector.identity

    path = tiny("qwen3vl").mmproj
    other = rewritten(
        "qwen3vl", tmp_path / "b", change=lambda t: t | {"mm.2.bias": -t["mm.2.bias"]}
    )
    assert identity(path) == identity(shutil.copy(path, tmp_path / "a"))
    assert len({identity(path), identity(other), identity(path, image_max_tokens=9)}) == 3


def test_the_brake_ends_a_tile_and_leaves_no_trace():
    with opened(tiny("gemma3").mmproj, abort_flag=(abort_flag := AbortFlag())) as projector:
        abort_flag.set(True)
        with pytest.raises(Cancelled):
            projector.encode(IMAGE, 0)
        abort_flag.set(False)
        assert distance(projector.encode(IMAGE, 0), expected("gemma3")) < CLOSE


def _swapped(tensors):
    names = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(names.get(p, p) for p in name.split(".")): t for name, t in tensors.items()}


def test_a_legacy_llava_file_is_read(tmp_path):
    def legacy(tensors):
        idle = {n.replace("blk.1.", "blk.2."): t for n, t in tensors.items() if "blk.1." in n}
        halves = {"v.patch_embd.weight": tensors["v.patch_embd.weight"].astype(np.float16)}
        return _swapped(tensors | idle | halves)

    absent = ["projector_type", "vision.feature_layer", "vision.image_aspect_ratio"]
    keys = {f"clip.{key}": None for key in [*absent, "vision.image_resize_algo"]}
    keys |= {"clip.vision.projection_dim": 768, "clip.has_llava_projector": True}
    with opened(rewritten("llava", tmp_path / "m", keys=keys, change=legacy)) as projector:
        assert (projector.encoder.projector_type, projector.encoder.config.output_width) == (
            "mlp",
            WIDTH,
        )
        assert distance(encoded(projector, IMAGE), expected("llava")) < CLOSE


@pytest.mark.parametrize(
    ("family", "keys", "error", "cause"),
    [
        ("gemma3", {"projector_type": "ldp"}, PluginError, "clip-ldp"),
        ("gemma3", {"has_vision_encoder": False}, ModelFileError, "no vision encoder"),
        ("gemma3", {"vision.patch_size": 0}, ModelFileError, "patch_size"),
        ("gemma3", {"vision.patch_size": 14}, ModelFileError, "patch_embd.weight has the shape"),
        ("gemma3", {"vision.projector.scale_factor": 3}, ModelFileError, "cannot be merged"),
        ("gemma3", {"vision.attention.head_count": 5}, ModelFileError, "5 heads"),
        ("gemma3", {"vision.image_std": [1.0, 0.0, 1.0]}, ModelFileError, "image_std"),
        ("gemma3", {"vision.block_count": 4}, ModelFileError, "v.blk.3.ln1.weight is missing"),
        ("llava", {"vision.image_grid_pinpoints": [35, 71]}, ModelFileError, "whole crops"),
        ("llava-next", {"vision.mm_patch_merge_type": "flat"}, ModelFileError, "'flat'"),
        ("pixtral", {"vision.spatial_merge_size": 2}, ModelFileError, "mm.patch_merger"),
        ("lfm2", {"vision.preproc_tile_size": 50}, ModelFileError, "whole number of tokens"),
        ("idefics3", {"vision.preproc_image_size": 4000}, ModelFileError, "over 16 tiles"),
        ("qwen3vl", {"vision.attention.head_count": 32}, ModelFileError, "cannot rotate"),
        ("qwen3vl", {"vision.image_max_pixels": 1 << 26}, ModelFileError, "--image-max-tokens"),
        ("qwen3vl", {"vision.image_max_pixels": 1 << 30}, ModelFileError, "less than or equal"),
        ("qwen3vl", {"vision.is_deepstack_layers": None}, ModelFileError, "not part of it"),
    ],
    ids=str,
)
def test_a_file_that_cannot_run_is_refused(family, keys, error, cause, tmp_path):
    path = rewritten(family, tmp_path / "m", keys={f"clip.{k}": v for k, v in keys.items()})
    with pytest.raises(error, match=cause):
        opened(path)


def test_weights_that_are_not_numbers_are_noticed(tmp_path):
    path = rewritten(
        "llava", tmp_path / "m", change=lambda t: t | {"mm.2.bias": t["mm.2.bias"] * np.nan}
    )
    with opened(path) as projector, pytest.raises(ComputeError, match="not numbers"):
        projector.encode(IMAGE, 0)


def test_a_model_and_a_projector_are_not_taken_for_each_other(tiny_file):
    with pytest.raises(ModelFileError, match="no vision encoder"):
        opened(tiny_file)
    with pytest.raises(ModelFileError, match="--mmproj"):
        Engine(tiny("llava").mmproj)


def test_rows_beyond_a_tensor_are_a_mistake_of_the_plugin():
    with pytest.raises(PluginError, match="choice of rows"):
        nn.take(nn.constant(np.ones((3, 2))), [3])


@pytest.mark.parametrize("family", ["idefics3", "llava", "gemma3"])
def test_the_language_model_converts_with_its_template_and_tokens(family, tmp_path):
    folder, _, _, processor = tiny(family)
    convert(folder, tmp_path / "m.gguf")
    with ModelFile(tmp_path / "m.gguf") as file:
        assert file.metadata["tokenizer.chat_template"] == processor.chat_template
        for text, id in processor.tokenizer.get_added_vocab().items():
            assert file.metadata["tokenizer.ggml.tokens"][id] == text
        assert not [name for name in file.tensors if name.startswith(("v.", "mm."))]


def test_the_command_writes_an_mmproj_file(tmp_path):
    assert main(["convert", str(tiny("gemma3").folder), "--mmproj", "-o", str(tmp_path)]) == 0
    with opened(tmp_path / "mmproj-gemma3-F16.gguf") as projector:
        assert projector.encoder.projector_type == "gemma3"
    with pytest.raises(InputError, match="no vocabulary"):
        convert(tiny("gemma3").folder, tmp_path, mmproj=True, vocab_only=True)


def test_llavas_config_may_leave_the_usual_settings_out(tmp_path):
    def sparse(config):
        del config["text_config"]["rms_norm_eps"], config["vision_config"]["hidden_act"]

    folder = edited("llava", tmp_path / "c", "config.json", sparse)
    convert(folder, tmp_path / "m.gguf")
    convert(folder, tmp_path / "mmproj.gguf", "F32", mmproj=True)
    with ModelFile(tmp_path / "m.gguf") as file, opened(tmp_path / "mmproj.gguf") as projector:
        assert file.metadata["llama.attention.layer_norm_rms_epsilon"] == pytest.approx(1e-6)
        assert distance(encoded(projector, IMAGE), expected("llava")) < CLOSE


@pytest.mark.parametrize(
    ("family", "file", "change", "cause"),
    [
        ("llava", "config", lambda c: c["vision_config"].update(model_type="dinov2"), "dinov2"),
        ("mistral3", "config", lambda c: c.update(vision_feature_layer=-2), "vision_feature_layer"),
        ("gemma4-e2b", "config", lambda c: c["text_config"].update(pad_token_id=1), "pad_token_id"),
        ("llava", "config", lambda c: c.update(vision_feature_layer=[1, 2]), "several layers"),
        ("gemma3", "config", lambda c: c.update(architectures=["X"]), "no vision encoder"),
        ("gemma3", "config", lambda c: c["vision_config"].update(hidden_size=64), "wrong shape"),
        ("gemma3", "processor_config", lambda c: c.clear(), "preprocessor_config.json"),
    ],
)
def test_an_encoder_that_cannot_be_converted_is_refused(family, file, change, cause, tmp_path):
    folder = edited(family, tmp_path / "c", f"{file}.json", change)
    with pytest.raises(ConversionError, match=cause):
        convert(folder, tmp_path / "m.gguf", mmproj=True)
