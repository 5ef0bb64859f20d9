"""A GGUF file's tokenizer, of each algorithm: it encodes in Python and compiled, and decodes."""

from collections.abc import Iterator
from pathlib import Path

from llamaloom.modelfile import ModelFile, Vocabulary
from llamaloom.plugins import installed_plugins
from llamaloom_tokenizers import base

from ._files import NUMBERS, gguf_bytes
from ._vocabularies import ALGORITHMS, TEXT, vocabulary

WORDS = [*NUMBERS, "▁".encode(), b"<mask>", b"<|end|>", b"<PRE>", b"mmbert", b"\\", b"eot_token_id"]


def seeds(folder: Path) -> Iterator[bytes]:
    base.COMPILE_AFTER = 0
    for algorithm in ALGORITHMS:
        installed_plugins().tokenizers.load(algorithm)
        yield gguf_bytes(vocabulary(algorithm), {})


def run(data: bytes, folder: Path) -> None:
    (path := folder / "input").write_bytes(data)
    with ModelFile(path) as file:
        known = Vocabulary(file.metadata, source="input")
    tokenizer = installed_plugins().tokenizers.load(known.algorithm)(known)
    text, results = TEXT + "".join(known.tokens[:20])[:200], []
    for base.SHORT_TEXT in 1 << 30, 0:
        results.append([tokenizer.encode(text, special=special) for special in (True, False)])
    assert results[0] == results[1]
    assert all(0 <= token < len(known.tokens) for tokens in results[0] for token in tokens)
    for token in range(len(known.tokens)):
        tokenizer.piece(token, special=True)
