"""GBNF, Lark and regular expressions: each is compiled, and then followed at random."""

from collections.abc import Iterator
from pathlib import Path

from ._chats import answer

MAX_BYTES = 300
WORDS = [
    *b'root ::= | ( ) " [ [^ ] - * + ? {2} {1,} {0,9} {99999} . \\x41 \\u00e9 \\U0001F999'.split(),
    *b"\\d \\W # <s> !<s> <[3]> start: %json %ignore [lazy] / ~ ~99999 & .. (?i) \\p{L}".split(),
]
_SEEDS = [
    'root ::= "a" x{2,3} | [^a-z\\n]+ # b\nx ::= ("\\x41" | root)? <s> .',
    'root ::= w ("," w)*\nw ::= [a-z\\d]{1,4} | "é"',
    'start: "a" B c*\nB: /b+/ & ~"bb"\nc[lazy]: "c"~2..3',
    'start: %json {"type": "array", "minItems": 2} | <[257]>',
    r"/(?i)^(ab|\d{2,3})+[^\W_]?\p{L}$",
]


def seeds(folder: Path) -> Iterator[bytes]:
    return (seed.encode() for seed in _SEEDS)


def run(data: bytes, folder: Path) -> None:
    text = data.decode(errors="surrogateescape")
    if text.startswith("/"):
        answer(data, regex=text[1:])
    else:
        answer(data, grammar=text)
