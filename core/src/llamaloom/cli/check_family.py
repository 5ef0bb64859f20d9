"""Compare a model family with transformers and llama.cpp, on a tiny random model."""

import argparse
import json

from ..errors import InputError
from ..testing import check_family, tiny_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model_type",
        metavar="TYPE",
        help="`model_type` of its config.json, such as qwen2, or a .gguf file",
    )
    add(
        "--settings",
        metavar="JSON",
        default="{}",
        help="more of its config, such as a small sliding window",
    )
    add("--model-class", metavar="NAME", help="in transformers, if it is no language model")
    add(
        "--peer",
        action=argparse.BooleanOptionalAction,
        help="llama.cpp too; by default if installed",
    )
    add("--keep", metavar="FOLDER", help="leave the checkpoint and the files there")


def _config(model_type: str, settings: str) -> object:
    if model_type.lower().endswith(".gguf"):
        if settings != "{}":
            raise InputError("A GGUF file has its own settings. Leave out --settings.")
        return model_type
    try:
        return tiny_config(model_type, **json.loads(settings))
    except (TypeError, ValueError) as error:
        raise InputError(f"The type and --settings give no config: {error}") from None


def execute(arguments: argparse.Namespace) -> int:
    errors = check_family(
        _config(arguments.model_type, arguments.settings),
        model_class=arguments.model_class,
        peer=arguments.peer,
        folder=arguments.keep,
    )
    for name, found in errors.items():
        print(f"{name:16}{found:.3%}")
    if "llama.cpp" not in errors:
        print(f"{'llama.cpp':16}not run")
    return 0
