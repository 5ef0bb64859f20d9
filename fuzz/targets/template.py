"""A model file's chat template, from compiling it to the tokens of a chat with tools."""

from collections.abc import Iterator
from pathlib import Path

from jinja2.filters import FILTERS

from llamaloom.config.chat import ChatOptions
from llamaloom.templating import limits
from llamaloom_chat_formats.templates import ChatML, Llama2

from ._chats import MESSAGES, TOOLS, chat

MAX_BYTES = 600
WORDS = [
    *(f"|{name}".encode() for name in FILTERS),
    *(f".{name}(".encode() for name in {*dir(str), *dir(dict), *dir(list)} if name[0] != "_"),
    *b"{{ }} {% %} 999999 ** * ~ [1:] range( namespace( messages tools loop self recursive".split(),
]
_SEEDS = [
    "{% macro f(v) %}{{ v | tojson(indent=2) }}{% endmacro %}{{ f(tools) }}{{ f(messages[1:]) }}",
    "{% set n = namespace(v='a' * 99) %}{% for i in range(9) %}{% set n.v = n.v ~ i %}{% endfor %}"
    "{{ n.v.split('a') | join('%s' % 2 ** 9) | center(99) }}"
    "{{ '{:9}'.format(strftime_now('%Y')) }}",
    '<think><tool_call>"arguments"{% for m in messages if m.role %}{% generation %}{{ m.content }}'
    "{% endgeneration %}{% for c in m.tool_calls %}{{ c.function }}{% endfor %}{% endfor %}",
]


def seeds(folder: Path) -> Iterator[bytes]:
    limits._MAX_SECONDS = 1  # So that endless loops take less of the run.
    return (seed.encode() for seed in {*_SEEDS, ChatML.source, Llama2.source})


def run(data: bytes, folder: Path) -> None:
    chat(data.decode(errors="surrogateescape")).prepare(MESSAGES, ChatOptions(tools=TOOLS))
