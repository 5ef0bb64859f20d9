"""Tiny checkpoints with an MTP layer, which transformers does not save."""

import json
import re
from dataclasses import dataclass, field

import numpy as np
from safetensors.numpy import load_file, save_file

from llamaloom import Engine
from llamaloom.memory import Batch
from tests.architectures.cases import FULL, LOCAL
from tests.architectures.cases.mixtures import LLAMA3
from tests.architectures.families import CASES
from tests.models import converted

_NUMBERED = {
    "block": "model.layers.{}.",
    "projection": "model.layers.{}.eh_proj",
    "norms": tuple(f"model.layers.{{}}.{name}" for name in ("enorm", "hnorm", "shared_head.norm")),
}
QWEN = {
    "block": "mtp.layers.0.",
    "projection": "mtp.fc",
    "norms": ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"),
}
LING = {"norms": (*_NUMBERED["norms"][:2], "model.layers.{}.final_layernorm")}
MIMO = {
    "block": "model.mtp.layers.0.",
    "projection": "model.mtp.layers.0.eh_proj",
    "norms": tuple(f"model.mtp.layers.0.{n}" for n in ("enorm", "hnorm", "final_layernorm")),
    "renamed": ("post_attention_layernorm", "pre_mlp_layernorm"),
}
_MIXER = "mtp.hyper_connection_mixer."
STEP = {"norms": (*_NUMBERED["norms"][:2], "model.layers.{}.transformer.shared_head.norm")}
NEMOTRON = {
    "block": "mtp.layers.0.",
    "projection": "mtp.layers.0.eh_proj",
    "norms": ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm"),
}


@dataclass(frozen=True)
class WithMTP:
    """How a published checkpoint of one of the `CASES` has its MTP layer."""

    like: int = -1
    """The layer whose tensors its block has."""
    names: dict = field(default_factory=dict)
    settings: dict = field(default_factory=lambda: {"num_nextn_predict_layers": 1})
    peer: bool = True
    """Whether llama.cpp runs the layer."""
    exported: bool = True
    """Whether llama.cpp's converter writes it."""
    then: int | None = None
    """The layer whose tensors a second block has, as `mtp.layers.1`."""
    mlp: int | None = None
    """The layer whose MLP its block has, if that is another."""
    more: dict = field(default_factory=dict)
    """The shapes of further tensors."""
    fused: bool = False
    """Whether llama.cpp runs it only with one matrix for Q, K and V."""


MTP_CASES = {
    "qwen35": WithMTP(1, QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen35moe": WithMTP(1, QWEN, {"mtp_num_hidden_layers": 1}),
    "qwen3next": WithMTP(1, QWEN, {}),
    "glm4moe": WithMTP(),
    # llama.cpp's MTP layer has no indexer, so these select every token.
    "deepseek32": WithMTP(settings={"num_nextn_predict_layers": 1, "index_topk": 64}),
    "glm-dsa": WithMTP(settings={"num_nextn_predict_layers": 1, "index_topk": 64}),
    "glm-4.7-flash": WithMTP(),
    "deepseek v3": WithMTP(exported=False),
    "glm4": WithMTP(peer=False),
    "bailingmoe3": WithMTP(names=LING),
    "nemotron_h_moe, latent": WithMTP(2, NEMOTRON, then=1),
    "hy_v3": WithMTP(names=LING),
    "cohere2moe": WithMTP(),
    "cohere2moe with shared experts": WithMTP(),
    "mellum": WithMTP(names=QWEN),
    "mimo2": WithMTP(1, MIMO, fused=True),
    "step35": WithMTP(
        1,
        STEP,
        mlp=0,
        more={"model.layers.{}.transformer.shared_head.output": (320, 128)},
        settings={"num_nextn_predict_layers": 1, "layer_types": [FULL, LOCAL] * 2}
        | {"rope_theta": [500.0, 100.0] * 2, "partial_rotary_factors": [0.5, 1.0] * 2}
        | {"rope_scaling": LLAMA3},
    ),
    "glm5-next": WithMTP(
        1, {"without": "hc_"}, {"num_nextn_predict_layers": 1, "index_topk": 64}, mlp=2
    ),
    "qwen4exp": WithMTP(
        1,
        QWEN | {"projection": None, "norms": QWEN["norms"][:1]},
        {"mtp_num_hidden_layers": 1},
        more={
            **dict.fromkeys(("mtp.fc_embedding", "mtp.fc_hidden"), (128, 128)),
            **dict.fromkeys(("mtp.pre_fc_norm_hidden", f"{_MIXER}hc_norm"), (512,)),
            f"{_MIXER}input_mix_weight_down": (32, 512),
            f"{_MIXER}input_mix_weight_up": (512, 32),
        },
    ),
}


def with_mtp(name, folder):
    """Save the case in folder/checkpoint with a random MTP layer, and return its file."""
    CASES[name].save(folder / "checkpoint")
    add_mtp(folder / "checkpoint", MTP_CASES[name])
    return converted(folder / "checkpoint", folder / "model.gguf")


def add_mtp(checkpoint, own):
    names, config = _NUMBERED | own.names, json.loads((checkpoint / "config.json").read_text())
    text, random = config.get("text_config", config), np.random.default_rng(1)
    count = text.get("num_hidden_layers") or len(text["layers_block_type"])
    width = text["hidden_size"]
    shapes = {names["projection"]: (width, 2 * width)} | own.more
    added = {f"{n}.weight": random.normal(0, width**-0.5, s) for n, s in shapes.items() if n}
    added |= {norm + ".weight": random.uniform(0.4, 1.4, width) for norm in names["norms"]}
    tensors = {n: v.copy() for n, v in load_file(checkpoint / "model.safetensors").items()}
    for stored, values in tensors.items():
        in_mlp = own.mlp is not None and re.search(r"\.(mlp|moe|share_expert)\.", stored)
        if "without" in names and names["without"] in stored:
            continue
        like = own.mlp if in_mlp else own.like % count
        if found := re.fullmatch(rf"(?!vision).*\.layers\.{like}\.(.*)", stored):
            shuffled = random.permutation(values.reshape(-1)).reshape(values.shape)
            added[names["block"] + found[1].replace(*names.get("renamed", ("", "")))] = shuffled
        elif found := re.fullmatch(rf".*\.layers\.{own.then}\.(.*)", stored):
            added["mtp.layers.1." + found[1]] = values
    text |= own.settings
    tensors |= {stored.format(count): values.astype(np.float32) for stored, values in added.items()}
    (checkpoint / "model.safetensors").unlink()
    save_file(tensors, checkpoint / "model.safetensors")
    (checkpoint / "config.json").write_text(json.dumps(config))


def our_drafts(path, prompt, following, **options):
    """The draft head's logits after each of `following`. The prompt runs in two chunks."""
    exact = {"cache_type_k": "f32", "cache_type_v": "f32", "kernels": False, "flash_attn": False}
    with Engine(
        path, n_ctx=256, **(options if "kernels" in options else exact | options)
    ) as engine:
        runner, tokens, count = engine._model.runner, [*prompt, *following], len(prompt)
        for part in range(19), range(19, count):
            runner.run(Batch([tokens[n] for n in part], part, [0] * len(part), [len(part) - 1]))
        rows, states = [], [runner.hidden_states.at(0, count - 1)]
        for end in range(count + 1, len(tokens) + 1):
            parts = tokens[count:end], range(count, end), [0] * (end - count), []
            [logits], [state] = runner.draft(Batch(*parts, hidden=np.array(states)))
            rows.append(logits)
            states.append(state)
    return np.array(rows)
