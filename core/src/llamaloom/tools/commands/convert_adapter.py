"""`convert_adapter`: writes a PEFT LoRA adapter as GGUF."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from ...config.validation import PathName, checked
from ...convert.gguf.output import within
from ...convert.gguf.tensors import OutputTensor
from ...convert.gguf.writer import Destination, Written, make_shards, write_gguf
from ...convert.hf.family import Family, read_family
from ...convert.hf.files import read_json
from ...convert.lora.adapter import adapter_sources
from ...convert.lora.peft import CONFIG, WEIGHTS, PeftAdapter, read_peft
from ...convert.quantize.quant_types import QUANTS, fit
from ...errors import ConversionError, DownloadError, InputError, ModelNotFoundError
from ...hub.fetch import fetch_files, is_hub_model, list_files
from ...hub.request import HubAccess
from ...modelfile.lora import TYPE_NAMES
from ...plugins import Plugins, installed_plugins
from .convert import Threads, with_type

_BASE_CONFIG = "config.json"


@checked
def is_adapter(
    folder: PathName,
    *,
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
) -> bool:
    """Whether a folder or a repository holds a PEFT adapter, and no whole model."""
    names: Collection[str] = ()
    if is_hub_model(folder):
        names = list_files(str(folder), revision=revision, token=token, offline=offline)
    with contextlib.suppress(OSError, ValueError):
        names = os.listdir(folder)
    whole = _BASE_CONFIG in names and any(re.match(r"model\b.*\.safetensors", n) for n in names)
    return CONFIG in names and not whole


@checked
def convert_adapter(
    adapter: PathName,
    output: PathName | None = None,
    quant: str = "F32",
    *,
    base: PathName | None = None,
    name: str | None = None,
    plugins: Sequence[str] = (),
    revision: str | None = None,
    token: str | None = None,
    offline: bool = False,
    dry_run: bool = False,
    threads: Threads = 0,
    progress: bool = False,
) -> Written:
    """Write a PEFT folder or repository as a GGUF adapter: in F32, F16, BF16, Q8_0 or "auto".

    `base` is the folder or repository of the model that it was trained on, by default the one that
    it names. Only its config.json is read. The output is named as by `convert`.
    """
    if quant.upper() not in (*TYPE_NAMES, "AUTO"):
        raise InputError(
            f"An adapter cannot be {quant!r:.40}. Choose one of {', '.join(TYPE_NAMES)}."
        )
    access = HubAccess(revision=revision, token=token, offline=offline, progress=progress)
    home = folder = Path(adapter)
    stem = folder.resolve().name
    if is_hub_model(adapter):
        home, folder = Path(), fetch_files(str(adapter), [CONFIG, WEIGHTS], **access)
    elif revision:
        raise InputError(f"A revision chooses within a repository, and {folder} names none.")
    peft = read_peft(folder)
    label, config = _find_base(peft, base, access)
    family = _read_base(config, label, installed_plugins().pinned(plugins))
    sources = adapter_sources(peft, family, base=label)
    if (kind := quant.upper()) == "AUTO":
        kind = "BF16" if peft.targets[0].a.dtype == "BF16" else "F16"
    metadata = {
        "general.architecture": family.architecture,
        "general.type": "adapter",
        "general.name": (name or stem).encode(errors="replace").decode(),
        "general.file_type": QUANTS[kind].file_type,
        "adapter.type": "lora",
        "adapter.lora.alpha": peft.settings.lora_alpha,
    }
    tensors = [OutputTensor(one, fit(QUANTS[kind].bulk, one.shape[-1])) for one in sources]
    path = within(with_type(output, kind) or home, f"{stem}-LoRA-{kind}.gguf")
    to = Destination(path, [folder / CONFIG, folder / WEIGHTS, config], threads, progress, dry_run)
    return write_gguf(to, make_shards(metadata, tensors), label="Converting")


def _find_base(peft: PeftAdapter, given: PathName | None, access: HubAccess) -> tuple[str, Path]:
    """What to call it, and its config.json."""
    base = given or peft.settings.base_model_name_or_path
    if base and os.path.isdir(base):
        return str(base), Path(base, _BASE_CONFIG)
    remedy = "Name the base model's folder or repository with --base."
    # The oldest repositories, such as gpt2, have no owner.
    if isinstance(base, str) and is_hub_model(base if "/" in base else f"owner/{base}"):
        try:
            access = access | {"revision": None if given else peft.settings.revision}
            return base, fetch_files(base, [_BASE_CONFIG], **access) / _BASE_CONFIG
        except (ModelNotFoundError, DownloadError) as error:
            raise type(error)(f"The base's config.json is needed. {error} {remedy}") from error
    if given:
        raise ModelNotFoundError(f"The base {given} is not a folder with a config.json. {remedy}")
    cause = f"names the base {base}, which is not a folder here" if base else "names no base"
    raise ModelNotFoundError(f"{peft.folder / CONFIG} {cause}. {remedy}")


def _read_base(config: Path, label: str, plugins: Plugins) -> Family:
    """QLoRA names a quantized base, which differs from the original only in its weights."""
    name, keys = Path(label).name, read_json(config)
    if not keys.pop("quantization_config", None):
        return read_family(config.parent, plugins, name=name)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, _BASE_CONFIG).write_text(json.dumps(keys))
        try:
            return read_family(Path(scratch), plugins, name=name)
        except ConversionError as error:
            raise ConversionError(str(error).replace(scratch, str(config.parent))) from None
