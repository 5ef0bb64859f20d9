"""Turns core's C declarations into a cffi module, and into a check against ggml's headers."""

import re
from pathlib import Path

import cffi

from .support import BuildError

_HEADERS = ("stddef.h", "ggml.h", "ggml-alloc.h", "ggml-backend.h", "ggml-cpu.h", "ggml-rpc.h")
_IN_BACKENDS = {"ggml_backend_score"}
"""Backends export it, and no public header has it."""


def fitted(declarations: str, include: Path) -> str:
    """Give each `NAME = ...` its number from the headers in `include`."""
    headers = "".join((include / name).read_text(encoding="utf-8") for name in _HEADERS[1:])

    def number(match: re.Match[str]) -> str:
        found = re.search(rf"\b{match[1]}[ =]+(\d+)", headers)
        if found is None:
            raise BuildError(f"ggml's headers give no number for {match[1]} of declarations.h.")
        return f"{match[1]} = {found[1]}"

    return re.sub(r"(\w+) = \.\.\.", number, declarations)


def _parse(declarations: str) -> cffi.FFI:
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    return ffi


def write_module(declarations: str, path: Path) -> None:
    """ABI mode, parsed here: one wheel serves every Python, and importing it parses no C."""
    ffi = _parse(declarations)
    ffi.set_source(path.stem, None)
    ffi.emit_python_code(str(path))


def header_check(declarations: str) -> str:
    """C that compiles only if each of our declarations agrees with ggml's headers."""
    ffi = _parse(declarations)
    text = re.sub(r"//.*", "", declarations)
    facts = [f"{name} == {value}" for name, value in re.findall(r"(\w+) = (-?\d+)", text)]
    for struct in re.findall(r"(struct \w+) \{", text):
        facts.append(f"sizeof({struct}) == {ffi.sizeof(struct)}")
        for name, field in ffi.typeof(struct).fields or ():
            facts.append(f"offsetof({struct}, {name}) == {field.offset}")
            facts.append(f"sizeof((({struct} *) 0)->{name}) == {ffi.sizeof(field.type.cname)}")
    # C lets functions and typedefs be declared again, but only with the same type.
    repeatable = re.sub(r"(struct|enum) \w+ \{[^}]*\};", "", text)
    # It also lets us declare a function that the headers have dropped.
    functions = re.findall(r"(?m)^(?!typedef)\w[^(;{]*?(\w+)\(", repeatable)
    facts += [f"sizeof(&{name})" for name in functions if name not in _IN_BACKENDS]
    lines = [f"#include <{header}>" for header in _HEADERS]
    lines += [f'_Static_assert({fact}, "declarations.h says {fact}");' for fact in facts]
    return "\n".join([*lines, repeatable])
