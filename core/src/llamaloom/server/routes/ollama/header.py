"""Describes a model in Ollama's terms from its GGUF header, without loading it."""

import contextlib
import functools
import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ....api.capabilities import capabilities_of
from ....api.model_spec import ModelSpec
from ....chat import Chat
from ....convert.quantize.quant_types import file_type_name
from ....errors import LlamaloomError
from ....hub.fetch import model_at_hand
from ....modelfile import ModelFile
from ....plugins import installed_plugins
from ....runtime.planning.scheduler import make_tokenizer
from ...http import notes
from .common import timestamp

_CAPABILITIES = {"generate": "completion", "vision": "vision", "embed": "embedding"}
_MAX_SUMMARIES = 1024


@dataclass(frozen=True)
class Summary:
    """What the lists of models say about a file. The defaults are for one that is not there yet."""

    digest: str
    modified: float = 0
    size: int = 0
    family: str = ""
    parameters: int = 0
    quantization: str = ""

    @property
    def details(self) -> dict[str, Any]:
        count = self.parameters
        size = f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M" if count else ""
        return {
            "parent_model": "",
            "format": "gguf",
            "family": self.family,
            "families": [self.family] if self.family else [],
            "parameter_size": size,
            "quantization_level": self.quantization,
        }


def summarize(spec: ModelSpec, path: Path | None) -> Summary:
    """It downloads nothing, and a damaged file does not keep the others from being listed."""
    with contextlib.suppress(LlamaloomError, OSError):
        if path := path or model_at_hand(spec.source, spec.load.plugins):
            return _summary(path, path.stat().st_mtime)
    return Summary(hashlib.sha256(ascii(spec.source).encode()).hexdigest())


@functools.lru_cache(_MAX_SUMMARIES)
def _summary(path: Path, modified: float) -> Summary:
    with ModelFile(path) as file:
        return Summary(
            digest=hashlib.sha256(file.sample()).hexdigest(),
            modified=modified,
            size=sum(shard.stat().st_size for shard in file.files),
            family=str(file.metadata.get("general.architecture", "")),
            parameters=sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
            quantization=file_type_name(file.metadata.get("general.file_type")),
        )


def describe(spec: ModelSpec, path: Path, context: int, *, verbose: bool) -> dict[str, Any]:
    """The answer of /api/show. `context` is the server's for this model, or 0 for the file's."""
    summary, load = summarize(spec, path), spec.load
    with ModelFile(path, overrides=load.kv_overrides, shards=load.shards) as file:
        try:
            capabilities, template = _capabilities(spec, file)
        except LlamaloomError as error:  # Copilot lists no model if one of them is an error.
            notes.note(f"The model cannot run. {error}")
            capabilities, template = [], ""
        info = {
            key: _plain(value, verbose=verbose)
            for key, value in file.metadata.items()
            if not key.startswith("tokenizer.chat_template")
        }
    info["general.parameter_count"] = summary.parameters
    if context:  # Clients size their prompts by it.
        info[f"{summary.family}.context_length"] = context
    return {
        "modelfile": "",
        "parameters": "\n".join(f"{name} {value}" for name, value in spec.sampling.items()),
        "template": template,
        "license": str(info.get("general.license", "")),
        "details": summary.details,
        "model_info": info,
        "capabilities": capabilities,
        "modified_at": timestamp(summary.modified),
    }


def _capabilities(spec: ModelSpec, file: ModelFile) -> tuple[list[str], str]:
    """The capabilities, and the chat template. Any model that can chat can be given tools."""
    tasks = capabilities_of(spec)
    found = [name for task, name in _CAPABILITIES.items() if task in tasks]
    if "generate" not in tasks:
        return found, ""
    plugins = installed_plugins().pinned(spec.load.plugins)
    tokenizer = make_tokenizer(file, plugins, spec.load.tokenizer)
    if tokenizer.infill:
        found.append("insert")
    if not spec.has_template(file):
        return found, ""
    chat = Chat(tokenizer, file, plugins, template=spec.template)
    detected = chat.detected()
    if detected.format.calls:
        found.append("tools")
    if detected.reasons:
        found.append("thinking")
    return found, chat.source


def _plain(value: Any, *, verbose: bool) -> Any:
    """As in Ollama, arrays such as the vocabulary are given only on request."""
    if isinstance(value, str | int | float):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if not verbose:
        return None
    if isinstance(value, np.ndarray):
        return value.tolist()
    return [_plain(item, verbose=True) for item in value]
