"""Stops a template that runs or grows without end.

Whatever can repeat passes a check of the time, and whatever can make a value much larger than its
operands is weighed, where possible before it is made. So are all values that are alive, together.
"""

import functools
import math
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

_MAX_SECONDS = 5  # Of the thread's own time, so that a busy machine does not count.
_SPARE_CHARACTERS, _GROWTH = 1 << 24, 8
_MAX_BITS = 1 << 16
_MAX_SOURCE = 250_000
_SMALL, _PER_ITEM = 256, 8  # In characters.
_SIZED_BY_NUMBERS = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "to_bytes"}
_SIZED_BY_NUMBERS |= {"batch", "slice", "tojson", "round"}
_JOINING = {"replace", "join", "indent", "translate", "wordwrap", "format", "format_map"}
_QUADRATIC, _QUICK_STEPS = {"sum", "wordwrap", "trim", "strip", "lstrip", "rstrip"}, 64
_FIELDS = (
    re.compile(r"%\(.*|%[^%a-zA-Z]*", re.DOTALL),
    re.compile(r"\{\{|(\{(?:\[[^\]]*\]?|[^}])*)"),
)
"""Those of `%` and of `format`, with their widths."""
# One call of these can take minutes.
_SLOW_FILTERS, _SLOW_METHODS = ("urlize", "striptags", "pprint"), ("encode", "decode", "fromkeys")
_FOR_PAGES = nodes.Extends, nodes.Block, nodes.Include, nodes.Import, nodes.FromImport


class _Meter:
    def __init__(self, given: object) -> None:
        self._deadline = time.thread_time() + _MAX_SECONDS
        self._weights: dict[int, tuple[object, int]] = {}  # A value is kept, so that its id is.
        self._made: dict[int, tuple[object, int]] = {}
        self._total = 0
        self.most = _SPARE_CHARACTERS + _GROWTH * self.weigh(given)

    def weigh(self, value: Any) -> int:
        """About the length of its text. A part counts as often as it occurs."""
        if isinstance(value, str | bytes):
            return len(value) + 1
        if not isinstance(value, list | tuple | dict):
            return len(value) if isinstance(value, range) else 1
        if id(value) not in self._weights:
            if len(self._weights) > 1 << 16:
                self._weights.clear()
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            self._weights[id(value)] = value, 1 + sum(map(self.weigh, parts))
        return self._weights[id(value)][1]

    def hold(self, value: object, size: int) -> None:
        """Count a value for as long as the template has it."""
        if size < _SMALL or id(value) in self._made:
            return
        self._made[id(value)] = value, size
        self._total += size
        if self._total > 4 * self.most:
            self._weights.clear()
            unused = sys.getrefcount((object(), 0)[0]) + 1  # The tuple has it too.
            for key in reversed(list(self._made)):
                if sys.getrefcount(self._made[key][0]) <= unused:
                    self._total -= self._made.pop(key)[1]
            if self._total > 3 * self.most:
                raise SecurityError(f"it holds over {3 * self.most:,} characters at once")

    def check(self, size: float = 0) -> None:
        if size > self.most:
            raise SecurityError(f"it makes a value of over {self.most:,} characters")
        if time.thread_time() > self._deadline:
            raise SecurityError(f"it runs for over {_MAX_SECONDS} seconds")


_meter: ContextVar[_Meter] = ContextVar("meter")


@contextmanager
def metered(given: object) -> Iterator[None]:
    """Around one rendering. A larger input allows larger values."""
    before = _meter.set(_Meter(given))
    try:
        yield
    finally:
        _meter.reset(before)


def _weighed(value: Any) -> Any:
    meter = _meter.get()
    if isinstance(value, int):
        _check_bits(value.bit_length())
    meter.check(size := meter.weigh(value))
    meter.hold(value, size + _PER_ITEM * len(value) if isinstance(value, list) else size)
    return value


def _sliced(value: Any) -> Any:
    """Count a slice, whose items are not new, and need not be weighed."""
    meter = _meter.get()
    meter.check()
    if isinstance(value, str | bytes | list | tuple):
        meter.hold(value, len(value) * (1 if isinstance(value, str) else _PER_ITEM))
    return value


def _check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise SecurityError(f"it makes a number of over {_MAX_BITS:,} bits")


def _each(items: Iterable[Any]) -> Iterator[Any]:
    meter, total = _meter.get(), 0
    for item in items:
        total += 0 if isinstance(items, Sized) else meter.weigh(item)
        meter.check(total)
        yield item


def _guard(name: str, subject: Any, others: list[Any], *, method: bool = False) -> None:
    """Before a method or a filter runs."""
    meter = _meter.get()
    size: float = 0
    if name in _SIZED_BY_NUMBERS:
        size = max((abs(n) for n in others if isinstance(n, int)), default=0)
        size = max([size, *(len(text) for text in others if isinstance(text, str))])
        if name == "round":
            size *= meter.most // _MAX_BITS
        elif name in ("indent", "expandtabs", "tojson"):
            size *= len(re.findall(r"[\n\t,\[{]", str(subject))) + 1
    if name in _JOINING and (weights := sorted(map(meter.weigh, [subject, *others])))[1:]:
        if name == "replace" and len(others) > 1 and isinstance(others[0], str):
            size += str(subject).count(others[0]) * meter.weigh(others[1])
        elif name == "join":
            texts = [one for one in (subject, *others) if isinstance(one, Sized)]
            size += len(texts[0]) * len(texts[1]) if texts[1:] else 0
        elif name.startswith("format"):
            size += len(re.findall("[%{]", str(subject))) * max(map(meter.weigh, others))
            size += _widths(str(subject), braces=method)
        elif name != "indent":
            size += weights[-1] * weights[-2]
    if name in _QUADRATIC and isinstance(subject, Sized):
        repeated = subject if name in ("sum", "wordwrap") else others
        size = max(size, len(subject) * meter.weigh(repeated) // _QUICK_STEPS)
    meter.check(size)


def _widths(pattern: str, *, braces: bool) -> float:
    """Of all fields together. One that is taken from an argument could be any."""
    fields = _FIELDS[braces].findall(pattern)
    if any("{" in field[1:] if braces else "*" in field for field in fields):
        return math.inf
    return sum(float(digits) for field in fields for digits in re.findall(r"\d+", field))


def _for_numbers(test: Any) -> Callable[..., bool]:
    """These tests use `%`, which would format a text."""

    def limited(value: Any, *args: Any, **kwargs: Any) -> bool:
        if isinstance(value, str | bytes):
            raise TypeError(f"{value!r:.40} is no number")
        return bool(test(value, *args, **kwargs))

    return limited


def _listed(values: Iterable[Any]) -> list[Any]:
    return [list(_each(value)) if _is_lazy(value) else value for value in values]


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, Sized)


def _limited(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # jinja2 hands some filters its own state.

    @functools.wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        listed = name in _JOINING | _QUADRATIC or name == "tojson"
        values = _listed(args[first:]) if listed else args[first:]
        _guard(name, values[0], [*values[1:], *kwargs.values()])
        result = function(*args[:first], *values, **kwargs)
        return _each(result) if _is_lazy(result) else _weighed(result)

    return limited


class _Instrument(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, (*_FOR_PAGES, nodes.EvalContextModifier)):
            raise SecurityError("it may not include, import, extend or escape, nor have blocks")
        if isinstance(node, nodes.For):
            node.iter = _through("each", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [
                one if isinstance(one, nodes.TemplateData) else _through("shown", one)
                for one in node.nodes
            ]
        elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice):
            return _through("sliced", node)
        made = isinstance(node, nodes.Concat | nodes.List | nodes.Dict | nodes.Tuple)
        made |= isinstance(node, nodes.Compare | nodes.Test)  # For the time that they take.
        return (
            _through("weighed", node) if made and getattr(node, "ctx", "load") == "load" else node
        )


def _through(check: str, node: Any) -> nodes.Filter:
    return nodes.Filter(node, f"<{check}>", [], [], None, None, lineno=node.lineno)


class LimitedEnvironment(ImmutableSandboxedEnvironment):
    """A Jinja sandbox that limits a template's time and memory."""

    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Raise the error as it is. Jinja's rewritten traceback holds its callers in a cycle."""
        raise

    def limit(self, source: str, dialect: NodeTransformer) -> nodes.Template:
        """Call it once, when all filters are in place. The result is for `from_string`."""
        if len(source) > _MAX_SOURCE:
            raise SecurityError(f"it has over {_MAX_SOURCE:,} characters")
        self.filters = {name: _limited(name, function) for name, function in self.filters.items()}
        self.filters |= {"<each>": _each, "<weighed>": _weighed, "<sliced>": _sliced}
        self.filters["<shown>"] = lambda value: _weighed(str(value))
        self.tests |= {n: _for_numbers(self.tests[n]) for n in ("odd", "even", "divisibleby")}
        del self.globals["lipsum"]
        for name in _SLOW_FILTERS:
            del self.filters[name]
        tree: nodes.Template = _Instrument().visit(dialect.visit(self.parse(source)))
        tree.set_environment(self)
        return tree

    @staticmethod
    def concat(parts: Iterable[str]) -> str:
        text: str = _weighed("".join(_each(iter(parts))))
        return text

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        slow = attr in _SLOW_METHODS and callable(value)
        return not slow and super().is_safe_attribute(obj, attr, value)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        name = str(getattr(method, "__name__", ""))
        values = _listed(args) if name in _JOINING else args
        named = [value for key, value in kwargs.items() if not key.startswith("_")]
        _guard(name, getattr(method, "__self__", ""), [*values, *named], method=True)
        return _weighed(super().call(context, function, *values, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        meter = _meter.get()
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else max(left, right).bit_length()
            _check_bits(max(bits, left.bit_length(), right.bit_length()))
        elif operator == "*" and isinstance(left, int) != isinstance(right, int):
            count, value = (left, right) if isinstance(left, int) else (right, left)
            meter.check(count * meter.weigh(value) if isinstance(value, Sized) else 0)
        elif operator == "%" and isinstance(left, str | bytes):
            _guard("format", left, [right])
        return _weighed(super().call_binop(context, operator, left, right))
