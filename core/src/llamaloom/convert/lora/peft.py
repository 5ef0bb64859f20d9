"""Reads a LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from ...config.validation import describe
from ...errors import ConversionError, ModelNotFoundError, UnsupportedError, abridged
from ..hf.files import interpreting, read_json
from ..hf.safetensors import FLOAT_TYPES, StoredTensor, list_tensors

CONFIG, WEIGHTS, PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
MERGE_INSTEAD = "Merge it with PEFT's merge_and_unload, and convert the whole model."

_PREFIX = "base_model.model."
_HALF = re.compile(r"(.+)\.lora_(embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "bias": "trained biases",
    "lora_bias": "trained biases",
    "trainable_token_indices": "trained tokens",
    "alora_invocation_tokens": "activated LoRA",
    "invocation_string": "activated LoRA",
    "layer_replication": "repeated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_Rank = Annotated[int, Field(gt=0)]
_Alpha = Annotated[float, Field(gt=-1e30, lt=1e30)]


class Settings(BaseModel):
    """The settings of adapter_config.json."""

    r: _Rank
    lora_alpha: _Alpha
    use_rslora: bool = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    target_parameters: list[str] = []
    base_model_name_or_path: str = ""
    revision: str | None = None
    """Of the base."""

    def rank(self, path: str) -> int:
        return self.rank_pattern.get(_first_match(self.rank_pattern, path), self.r)

    def scale(self, path: str) -> float:
        alpha = self.alpha_pattern.get(_first_match(self.alpha_pattern, path), self.lora_alpha)
        return alpha / (math.sqrt(self.rank(path)) if self.use_rslora else self.rank(path))

    def targets(self, parameter: str) -> bool:
        return any(f".{parameter}".endswith(f".{end}") for end in self.target_parameters)


@dataclass(frozen=True)
class Target:
    """The LoRA factors A and B of a module, or of one of its parameters."""

    module: str
    a: StoredTensor
    b: StoredTensor
    is_embedding: bool


@dataclass(frozen=True)
class PeftAdapter:
    """A PEFT adapter's folder: its settings, LoRA factors and other tensors."""

    folder: Path
    settings: Settings
    targets: list[Target]
    others: dict[str, StoredTensor]
    """The tensors that are no factors, by their names in the base."""


def read_peft(folder: Path) -> PeftAdapter:
    if not (folder / CONFIG).is_file():
        raise ModelNotFoundError(f"{folder} has no {CONFIG}. Pass the folder that PEFT saved.")
    settings = _read_settings(folder / CONFIG)
    if not (folder / WEIGHTS).exists():
        if (folder / PICKLE).exists():
            raise ConversionError(
                f"{folder} has its weights only as a PyTorch pickle, which is not read because it "
                "can run code. Save the adapter again with PEFT's save_pretrained."
            )
        raise ModelNotFoundError(f"{folder} has no {WEIGHTS}. Use a complete copy of the adapter.")
    halves: dict[tuple[str, bool], dict[str, StoredTensor]] = {}
    others = {}
    for name, tensor in list_tensors([folder / WEIGHTS]).items():
        if match := _HALF.fullmatch(name := name.removeprefix(_PREFIX)):
            halves.setdefault((match[1], bool(match[2])), {})[match[3]] = tensor
        else:
            others[name.replace(".base_layer", "")] = tensor
    if not halves:
        raise ConversionError(f"{folder / WEIGHTS} has no lora_A and lora_B. Pass a LoRA adapter.")
    targets = [_target(*key, found, folder / WEIGHTS) for key, found in halves.items()]
    return PeftAdapter(folder, settings, targets, others)


def _read_settings(path: Path) -> Settings:
    given = {key: value for key, value in read_json(path).items() if value is not None}
    if str(kind := given.get("peft_type", "LORA")).upper() != "LORA":
        raise UnsupportedError(f"{path} has the peft_type {kind!r:.40}, not LORA. {MERGE_INSTEAD}")
    used = [
        f"{what} ({key} is {given[key]!r:.60})"
        for key, what in _REFUSED.items()
        if given.get(key) and given[key] != "none"
    ]
    if str(start := given.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        used.append(f"a base whose weights were changed (init_lora_weights is {start!r:.40})")
    if used:
        raise UnsupportedError(
            f"{path} asks for {abridged(used)}, which a GGUF adapter cannot hold. {MERGE_INSTEAD}"
        )
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        raise ConversionError(f"{path} is invalid: {describe(error)}. Correct it.") from None
    for pattern in *settings.rank_pattern, *settings.alpha_pattern:
        try:
            _first_match({pattern: None}, "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ConversionError(
                f"{path} is invalid: {pattern!r:.80} is no regular expression ({error})."
            ) from None
    return settings


def _first_match(patterns: dict[str, Any], path: str) -> str:
    return next((one for one in patterns if re.fullmatch(rf"(.*\.)?({one})", path)), "")


def _target(module: str, is_embedding: bool, found: dict[str, StoredTensor], path: Path) -> Target:
    with interpreting(path):
        if len(found) == 1:
            raise ValueError(f"lora_{'B' if 'A' in found else 'A'} of {module} is missing")
        a, b = found["A"], found["B"]
        if len(a.shape) > 2:
            raise UnsupportedError(
                f"{path} adapts the convolution {module}, which a GGUF adapter cannot. "
                f"{MERGE_INSTEAD}"
            )
        for half in a, b:
            if half.dtype not in FLOAT_TYPES:
                raise ValueError(f"{half.name} is {half.dtype}")
        if len(a.shape + b.shape) != 4 or a.shape[:1] != b.shape[1:] or 0 in a.shape + b.shape:
            raise ValueError(f"lora_A of {module} is {a.shape}, and its lora_B is {b.shape}")
    # Where several parameters of a module are adapted, PEFT wraps it once for each.
    return Target(module.replace(".base_layer", ""), a, b, is_embedding)
