"""What published checkpoints and files of hybrids have, and the tiny ones of transformers lack."""

import gguf
import numpy as np
import pytest

from llamaloom.errors import ConversionError, ModelFileError, UnsupportedError
from llamaloom.plugins import installed_plugins
from tests.architectures.cases.hybrids import FALCON
from tests.architectures.families import CASES, prepared
from tests.architectures.test_published_sizes import family_of
from tests.architectures.test_their_files import exact_rows
from tests.models import rewritten


def config_of(name, *, without=(), **settings):
    saved = CASES[name].config().to_dict() | {"architectures": [name]} | settings
    family = installed_plugins().architectures.load(CASES[name].architecture)
    return family.config_type.from_hf({k: v for k, v in saved.items() if k not in without})


def test_kimi_linear_counts_its_attention_layers_from_one():
    config = config_of("kimi-linear", without=["layer_types"])
    assert config.per_layer["kv_heads"] == [0, 1, 0]


def test_lings_layers_after_its_last_whole_group_are_attention():
    config = config_of("bailingmoe3", without=["layer_types"], layer_group_size=3)
    assert config.per_layer["kv_heads"] == [0, 0, 1, 1]


def test_minimax_has_older_names_for_its_layers_and_factors():
    branches = "full_attention", "linear_attention", "mlp"
    old = {f"layernorm_{branch}_alpha": 3.5 for branch in branches}
    new = ["layer_types", *(f"{one}_alpha_factor" for one in ("full_attn", "linear_attn", "mlp"))]
    config = config_of("minimax-01", without=new, attn_type_list=[0, 1] * 4, **old)
    assert (config.residual_scale, config.recurrent) == (3.5, [True, False] * 4)


def test_older_rwkv6_files_have_each_share_apart(tmp_path):
    _, fused = prepared("rwkv6", tmp_path)
    tensors = {}
    for tensor in gguf.GGUFReader(fused).tensors:
        if "fused" in tensor.name:
            tensors[tensor.name] = None
            for letter, share in zip("wkvrg", tensor.data, strict=True):
                tensors[tensor.name.replace("fused", letter)] = share
    apart = rewritten(fused, tmp_path / "apart.gguf", tensors=tensors)
    assert tensors and np.array_equal(exact_rows(apart), exact_rows(fused))


def test_a_head_size_that_would_crash_ggmls_wkv_is_refused(tmp_path):
    _, path = prepared("rwkv7", tmp_path)
    small = rewritten(path, tmp_path / "small.gguf", keys={"rwkv7.wkv.head_size": 32})
    with pytest.raises(ModelFileError, match=r"wkv\.head_size"):
        exact_rows(small)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("falcon-h1", {"mamba_norm_before_gate": True}, "mamba_norm_before_gate"),
        ("nemotron_h", {"hybrid_override_pattern": "M?", "layers_block_type": None}, "pattern"),
        ("kimi-linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("bailingmoe3", {"no_kda_lora": False}, "no_kda_lora"),
        ("minimax-01", {"mlp_beta_factor": 2}, "beta factors"),
    ],
)
def test_a_setting_that_is_not_applied_is_refused(name, settings, named):
    with pytest.raises(UnsupportedError, match=named):
        config_of(name, **settings)


def test_a_limit_on_the_scans_step_is_refused(tmp_path):
    with pytest.raises(ConversionError, match="time_step_limit"):
        family_of(tmp_path, "falcon_h1", FALCON | {"time_step_limit": (0.0, 100.0)})
