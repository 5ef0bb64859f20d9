"""The rules that choose each tensor's type in a mix such as Q4_K_M, as llama-quantize does."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import PluginError
from ...ggml.types import F8_E4M3, TYPES_BY_NAME, TensorType
from ...hookspecs import QuantRules
from ...plugins import Plugins, installed_plugins
from .quant_types import QUANTS, Quant, fit

Shapes = Mapping[str, tuple[int, ...]]

_ROLES = {
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    "output": r"^output\.weight$",
    "value": r"attn_(v|qkv|qkv_gate|kv_b)\.weight",
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "merge": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "down": "ffn_down",
}
# Norms, routers, tables of positions, convolutions and other small tensors that steer much.
_KEPT = re.compile(
    r"(_norm|ffn_gate_inp|attn_rel_b|shortconv\.conv|indexer\.[qk]_proj)\.weight|altup|laurel"
    r"|per_layer_model_proj|ssm_conv1d|(^|\.)position_embd|^token_types\.|\.patch_(embd|merger)"
    r"|time_mix_(first|[wvag][0-2]|decay_w[12]|lerp_fused)\.weight|\.rel_pos|conv_dw"
)

_TINY, _SMALL = "IQ1_S IQ1_M IQ2_XXS IQ2_XS", "IQ2_S IQ2_M"
_LOW, _IQ4 = f"{_TINY} {_SMALL}", "IQ4_NL IQ4_XS"
_OTHERS = " ".join(name for name in QUANTS if name not in _LOW.split())
# For each role: the quantizations, what must all be true, and the type. The first that applies
# wins, and a family's `QuantRules` come first. `_model_facts` and `_place_facts` define the words.
_RULES: dict[str, list[tuple[str, str, str]]] = {
    "output": [
        ("Q8_0 MXFP4_MOE", "", "Q8_0"),
        ("*", "uneven", "Q8_0"),
        (f"{_LOW} IQ3_XXS", "", "Q5_K"),
        ("*", "", "Q6_K"),
    ],
    "embedding": [
        (_TINY, "", "Q2_K"),
        (f"{_SMALL} IQ3_XXS", "", "IQ3_S"),
        ("TQ1_0 TQ2_0 Q2_0", "", "Q4_K"),
    ],
    "value": [
        (_LOW, "grouped", "Q4_K"),
        (_LOW, "experts", "Q4_K"),
        (_SMALL, "", "IQ3_S"),
        (_TINY, "", "Q2_K"),
        ("*", "8-experts", "Q8_0"),
        ("Q4_K_M Q5_K_M", "favoured", "Q6_K"),
        ("Q2_K IQ3_M Q3_K_S Q3_K_M Q4_K_S Q4_K_M", "70B", "Q5_K"),
        ("Q2_K_S IQ3_XXS IQ3_XS IQ3_S", "70B grouped", "Q5_K"),
        ("Q2_K Q2_K_S IQ3_XXS IQ3_XS IQ3_S", "grouped", "Q4_K"),
        ("Q2_K", "", "Q3_K"),
        ("IQ3_XXS", "unguided", "IQ3_S"),
        ("Q3_K_M", "first-2", "Q5_K"),
        ("Q3_K_M IQ3_M", "", "Q4_K"),
        ("Q3_K_L", "", "Q5_K"),
        (_IQ4, "grouped", "Q5_K"),
        ("Q4_K_S", "first-4", "Q5_K"),
    ],
    "key": [
        (_LOW, "8-experts", "Q4_K"),
        (_OTHERS, "8-experts", "Q8_0"),
        ("IQ3_XS", "", "IQ3_XXS"),
        ("IQ3_XXS", "", "IQ2_S"),
    ],
    "query": [("IQ3_XS", "", "IQ3_XXS"), ("IQ3_XXS", "", "IQ2_S")],
    "merge": [
        (_LOW, "8-experts", "Q5_K"),
        ("IQ1_S IQ1_M", "", "IQ2_XXS"),
        (_SMALL, "", "IQ3_S"),
        (f"Q2_K Q3_K_S Q3_K_M Q4_K_S Q4_K_M {_IQ4}", "8-experts", "Q5_K"),
        ("IQ3_XXS IQ3_XS IQ3_S IQ3_M", "8-experts", "Q5_K"),
        ("*", "8-experts", "bulk"),
        ("Q2_K", "", "Q3_K"),
        ("IQ3_XXS", "", "IQ3_S"),
        ("Q3_K_M IQ3_M", "", "Q4_K"),
        ("Q3_K_L", "", "Q5_K"),
    ],
    "up": [("IQ3_XS", "middle", "IQ3_XXS")],
    "gate": [("IQ3_XS", "middle", "IQ3_XXS")],
    "down": [
        (_TINY, "early", "Q2_K"),
        (_SMALL, "early", "IQ3_S"),
        ("Q2_K", "", "Q3_K"),
        ("Q2_K_S IQ3_M", "early", "Q4_K"),
        ("IQ3_M", "8-experts favoured", "Q4_K"),
        ("IQ3_XXS", "unguided early", "Q4_K"),
        ("IQ3_XXS", "unguided", "Q3_K"),
        ("Q3_K_M", "earliest", "Q5_K"),
        ("Q3_K_M", "", "Q4_K"),
        ("Q3_K_L", "", "Q5_K"),
        ("Q4_K_M Q5_K_M", "favoured", "Q6_K"),
        (_IQ4, "unguided early", "Q5_K"),
        ("Q4_K_S", "early", "Q5_K"),
        ("Q4_0", "guided early", "Q4_1"),
        ("Q5_0", "guided early", "Q5_1"),
    ],
}


@dataclass(frozen=True)
class Overrides:
    """The tensor types that the user chose in place of the rules."""

    patterns: Sequence[tuple[re.Pattern[str], TensorType]] = ()
    output: TensorType | None = None
    embedding: TensorType | None = None

    def find(self, name: str, *, is_output: bool) -> TensorType | None:
        named = next((kind for pattern, kind in self.patterns if pattern.search(name)), None)
        if name == "output.weight":
            return self.output or named
        if name == "token_embd.weight":
            named = self.embedding or named
        elif role_of(name) == "embedding":
            named = named or self.embedding
        return named or (self.output if is_output else None)


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    has_rows = any(size > 1 for size in shape[:-1]) and all(shape)
    return has_rows and name.endswith("weight") and not _KEPT.search(name)


def role_of(name: str) -> str:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), "other")


def roles_of(shapes: Shapes) -> dict[str, str]:
    """An embedding that also gives the logits counts as the output."""
    roles = {name: role_of(name) for name in shapes}
    tied = "output.weight" not in shapes
    return {
        name: "output" if tied and role == "embedding" else role for name, role in roles.items()
    }


def layer_of(name: str) -> int:
    return int(match[1]) if (match := re.match(r"blk\.(\d{1,9})\.", name)) else -1


def setting(metadata: Mapping[str, Any], key: str, default: int = 0) -> int:
    """A whole number under the architecture's name. Of one for each layer, it is the first."""
    value = metadata.get(f"{metadata.get('general.architecture')}.{key}")
    if isinstance(value, list | np.ndarray) and len(value):
        value = value[0]
    return int(value) if isinstance(value, int | np.integer) else default


def choose_types(
    quant: Quant,
    shapes: Shapes,
    metadata: Mapping[str, Any],
    *,
    guided: bool = False,
    pure: bool = False,
    overrides: Overrides | None = None,
    plugins: Plugins | None = None,
) -> dict[str, TensorType]:
    """For those of a model's tensors that are quantized. `guided` is with an importance matrix."""
    roles, layers = roles_of(shapes), setting(metadata, "block_count")
    totals, seen = Counter(roles.values()), Counter[str]()
    catalog = (plugins or installed_plugins()).quant_rules
    architecture = str(metadata.get("general.architecture"))
    family = catalog.load(architecture) if architecture in catalog.offers else QuantRules
    known = _model_facts(metadata, family) | {"guided" if guided else "unguided"}
    by_layer = setting(metadata, "expert_count") > 1 and quant.name not in _LOW.split()
    types = {}
    for name in sorted(shapes, key=lambda name: (layer_of(name), name)):
        if not is_quantizable(name, shapes[name]):
            continue
        role, width = roles[name], shapes[name][-1]
        kind = overrides.find(name, is_output=role == "output") if overrides else None
        if quant.bulk is F8_E4M3 and role == "output" and not (kind or pure):
            kind = TYPES_BY_NAME["BF16"]  # As in FP8 checkpoints.
        elif not (kind or pure or quant.bulk.block == 1):
            if role == "value":
                facts = _place_facts(seen[role], totals[role])
            else:
                facts = _place_facts(layer_of(name) if by_layer else seen[role], layers)
            facts |= known | ({"uneven"} if width % quant.bulk.block else set())
            kind = _apply_rules(quant, name, role, facts, family)
            seen[role] += 1  # As in llama-quantize, a tensor that was overridden does not count.
        types[name] = fit(kind or quant.bulk, width)
    return types


def _apply_rules(
    quant: Quant, name: str, role: str, facts: set[str], family: type[QuantRules]
) -> TensorType:
    pinned = [("*", "", kind) for names, kind in family.pinned.items() if re.search(names, name)]
    if quant.name == "MXFP4_MOE" and not pinned:
        return quant.bulk if "exps." in name else TYPES_BY_NAME["Q8_0"]
    for quants, conditions, kind in *pinned, *family.rules.get(role, ()), *_RULES.get(role, ()):
        if (quants == "*" or quant.name in quants.split()) and facts.issuperset(conditions.split()):
            if kind != "bulk" and kind not in TYPES_BY_NAME:
                raise PluginError(f"A quant rule in {family.__module__} names no type: {kind!r}.")
            return TYPES_BY_NAME.get(kind, quant.bulk)
    return quant.bulk


def _model_facts(metadata: Mapping[str, Any], family: type[QuantRules]) -> set[str]:
    layers, experts = setting(metadata, "block_count"), setting(metadata, "expert_count")
    heads = setting(metadata, "attention.head_count")
    shared = setting(metadata, "attention.head_count_kv", heads)
    facts = {
        "grouped": heads >= 4 * shared > 0,
        "experts": experts >= 4,
        "8-experts": experts == 8,
        "70B": family.is_70b(layers=layers, heads=heads, kv_heads=shared),
    }
    return {fact for fact, holds in facts.items() if holds}


def _place_facts(index: int, count: int) -> set[str]:
    middle = count // 8 <= index < 7 * count // 8
    facts = {
        "first-2": index < 2,
        "first-4": index < 4,
        "earliest": index < count // 16,
        "early": index < count // 8,
        "middle": middle,
        "favoured" if not middle or (index - count // 8) % 3 == 2 else "unfavoured": True,
    }
    return {fact for fact, holds in facts.items() if holds}
