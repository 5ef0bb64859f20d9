"""Write a folder or a repository of safetensors as GGUF, with convert_hf_to_gguf.py's flags."""

import argparse
import json
from typing import Any

from .. import nn
from ..errors import InputError
from ..plugins import installed_plugins
from ..tools.commands.convert import convert
from . import convert_adapter, flags, llama_flags, reports, tool_flags

_REFUSED = {
    "Only little-endian files are read and written": "--bigendian",
    "The MTP layer is written into the model's own file": "--mtp",
    "Convert the repository's files for transformers": "--mistral-format",
    "Tensors are written in the form that every loader reads": "--fuse-gate-up-exps --fuse-qkv",
    "Use --outtype Q8_0": "--fp8-as-q8",
}
# Lists of objects in llama.cpp's metadata file, and the keys that GGUF has for them.
_RECORDS = {"general.base_models": "general.base_model", "general.datasets": "general.dataset"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", nargs="?", help="a folder, or a Hugging Face repository")
    add("-hf", "--hf-repo", metavar="REPO", help="the same")
    add("-o", "--outfile", dest="output", metavar="PATH", help="(default: NAME-TYPE.gguf)")
    add("--outtype", dest="quant", metavar="TYPE", help="auto (BF16 or F16), or any quantization")
    add("--imatrix", metavar="PATH", help="an importance matrix to guide the quantization")
    add("--model-name", dest="name", help="(default: the folder's or repository's)")
    add("--metadata", metavar="PATH", help="a JSON object of keys to set")
    add("--vocab-only", action="store_true", help="leave the weights out")
    add("--mmproj", action="store_true", help="write the vision encoder, not the language model")
    add("--no-mtp", dest="mtp", action="store_false", help="leave the MTP layer out")
    add("--target-model-dir", metavar="FOLDER", help="the checkpoint that a draft head is for")
    add("--dry-run", action="store_true", help="show the types and the size, and write nothing")
    add("-t", "--threads", type=flags.count, metavar="N", help="(default: one for each core)")
    add("--print-supported-models", action="store_true", help="list the classes that convert")
    reports.add_json_flag(parser)
    tool_flags.add_plugin_flag(parser)
    tool_flags.add_shard_flags(parser, "no limit")
    flags.add_hub_flags(parser, files=False)
    llama_flags.tolerate(parser, "--remote --sentence-transformers-dense-modules")
    llama_flags.tolerate(
        parser, "--use-temp-file --no-lazy", "tensors are always written one by one"
    )
    llama_flags.tolerate(parser, "--verbose", "--dry-run lists the tensors")
    convert_adapter.add_arguments(parser)
    llama_flags.refuse(parser, _REFUSED)


def execute(arguments: argparse.Namespace) -> int:
    if convert_adapter.handles(arguments):
        return convert_adapter.execute(arguments)
    if arguments.print_supported_models:
        catalog = installed_plugins().pinned(getattr(arguments, "plugins", ())).architectures
        families = list(map(catalog.load, catalog.names))
        if arguments.mmproj:
            families = [family for family in families if issubclass(family, nn.ImageEncoder)]
        classes = sorted({one for family in families for one in family.hf_classes})
        print(json.dumps(classes) if arguments.json else "\n".join(classes))
        return 0
    if bool(arguments.checkpoint) == bool(arguments.hf_repo):
        raise InputError("Name one folder or repository to convert.")
    given = tool_flags.keywords(arguments, convert) | {"token": arguments.hf_token}
    given["checkpoint"] = arguments.checkpoint or arguments.hf_repo
    if arguments.metadata is not None:
        given["metadata"] = _read_keys(arguments.metadata, arguments.output)
    reports.print_written(convert(**given), arguments)
    return 0


def _read_keys(path: str, output: str | None) -> dict[str, Any]:
    text, flat = tool_flags.read_input(path, output=output), {}
    try:
        keys = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(keys, dict):
        raise InputError(f"{path} does not hold a JSON object.")
    for key, value in keys.items():
        if key in _RECORDS and isinstance(value, list) and all(type(v) is dict for v in value):
            flat[f"{_RECORDS[key]}.count"] = len(value)
            for number, record in enumerate(value):
                flat |= {f"{_RECORDS[key]}.{number}.{name}": v for name, v in record.items()}
        else:
            flat[key] = value
    for key, value in flat.items():
        kinds = set(map(type, value)) if isinstance(value, list) else {type(value)}
        if not (kinds <= {int, float} or kinds in ({str}, {bool})):
            raise InputError(
                f"{key!r:.80} in {path} is not a text, a number, true, false or a list of one kind."
            )
    return flat
