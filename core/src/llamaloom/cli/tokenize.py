"""Turn a text into tokens, or with --decode tokens into text. Only the vocabulary is loaded."""

import argparse
import json
import os
import re
import sys
from pathlib import Path

from ..config import command_line
from ..config.options import LoadOptions
from ..config.validation import validate
from ..engine.model import LoadedModel
from ..errors import InputError
from . import flags, prompts

_ESCAPE = re.compile(rb"""\\(x[0-9A-Fa-f]{2}|[nrt'"\\])""")
_CONTROLS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", metavar="TEXT", help="the text")
    add("-f", "--file", metavar="PATH", help="read it from a file, byte for byte")
    add("--stdin", action="store_true", help="read it from standard input, as a pipe is anyway")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--ids", action="store_true", help="print only the ids, like [1, 2, 3]")
    add("--json", action="store_true", help="print the count, and each token's id and piece")
    add = parser.add_argument
    add("--no-bos", action="store_true", help="add neither a BOS nor an EOS token")
    add("--no-escape", action="store_true", help=r"leave \n, \t, \x41 and so on as they are")
    add("--no-parse-special", action="store_true", help="read control tokens as plain text")
    add("--show-count", action="store_true", help="also print the number of tokens")
    add("--decode", action="store_true", help="the input is token ids: print their text")
    add("--log-disable", action="store_true", help="for llama.cpp's scripts: nothing is logged")
    others = LoadOptions.model_fields.keys() - {"kv_overrides", "tokenizer", "plugins"}
    command_line.add_options(parser, "loading", [LoadOptions], skip=others)
    flags.add_hub_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.decode:
        for name in ("ids", "no_bos", "no_escape", "no_parse_special", "show_count"):
            if getattr(arguments, name):
                raise InputError(
                    f"--{name.replace('_', '-')} has no effect with --decode. Drop it."
                )
    options = validate(LoadOptions, command_line.given_options(arguments, [LoadOptions]))
    data = _read(arguments)
    path = flags.find_model(arguments, path=arguments.model, repo=arguments.hf_repo)
    model = LoadedModel(path, options, vocab_only=True)
    if arguments.decode:
        tokens = model.checked(_parse_ids(data))
    else:
        tokens = _encode(model, data, arguments)

    if arguments.json:
        output = _as_json(model, tokens)
    elif arguments.decode:
        output = model.decode(tokens, special=True)
    elif arguments.ids:
        output = f"{tokens}\n".encode()
    else:
        piece = model.tokenizer.piece
        output = b"".join(b"%6d -> '%s'\n" % (t, piece(t, special=True)) for t in tokens)
    if arguments.show_count and not arguments.json:
        output += b"Total number of tokens: %d\n" % len(tokens)
    sys.stdout.buffer.write(output)
    return 0


def _read(arguments: argparse.Namespace) -> bytes:
    """Unlike a prompt, it is taken as it is: a line break or a stray byte is a token too."""
    if arguments.prompt is not None:
        return os.fsencode(arguments.prompt)
    if arguments.file not in (None, "-"):
        try:
            return Path(arguments.file).read_bytes()
        except OSError as error:
            raise InputError(
                f"{arguments.file} cannot be read: {error.strerror}. Check the path."
            ) from None
    if sys.stdin is None or (prompts.at_terminal() and not (arguments.stdin or arguments.file)):
        raise InputError("There is no text. Give some with -p, -f, --stdin or a pipe.")
    return sys.stdin.buffer.read()


def _encode(model: LoadedModel, data: bytes, arguments: argparse.Namespace) -> list[int]:
    if not arguments.no_escape:
        data = unescape(data)
    text = data.decode(errors="surrogateescape")
    return model.encode(
        text, add_special=not arguments.no_bos, special=not arguments.no_parse_special
    )


def unescape(data: bytes) -> bytes:
    def meant(match: re.Match[bytes]) -> bytes:
        code = match[1]
        return bytes([int(code[1:], 16)]) if len(code) == 3 else _CONTROLS.get(code, code)

    return _ESCAPE.sub(meant, data)


def _parse_ids(data: bytes) -> list[int]:
    text = data.decode("utf-8-sig", "replace").strip().removeprefix("[").removesuffix("]")
    words = text.replace(",", " ").split()
    for word in words:
        if not re.fullmatch("-?[0-9]{1,18}", word):
            raise InputError(f"{word[:40]!r} is not a token id. Give ids like 1 2 3 or [1, 2, 3].")
    return list(map(int, words))


def _as_json(model: LoadedModel, tokens: list[int]) -> bytes:
    def piece(token: int) -> str | list[int]:
        data = model.tokenizer.piece(token, special=True)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return list(data)  # As llama.cpp's server gives part of a character.

    content = {
        "count": len(tokens),
        "tokens": [{"id": token, "piece": piece(token)} for token in tokens],
        "text": model.decode(tokens, special=True).decode(errors="replace"),
    }
    return json.dumps(content, ensure_ascii=False).encode() + b"\n"
