"""The jinja2 dialect that chat templates are written in, which transformers defines.

A template comes with a downloaded model, so it is untrusted code.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from .limits import LimitedEnvironment


def compile_template(source: str) -> jinja2.Template:
    """Render it within `limits.metered`."""
    environment = LimitedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[_GenerationBlock, loopcontrols],
        optimized=False,  # Working constants out would run a part of it, with no limit.
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=_strftime_now,
        # Functions in place of jinja2's classes, whose methods the sandbox does not check:
        # dict.clear(message) would change a message.
        dict=lambda *args, **items: dict(*args, **items),
        namespace=_namespace,
    )
    return environment.from_string(environment.limit(source, _NamespaceQueues()))


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body renders unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_render"), [], [], body).set_lineno(line)

    def _render(self, caller: Callable[[], str]) -> str:
        return caller()


class _NamespaceQueues(NodeTransformer):
    """Allows `set x = ns.list.append(item)` and `ns.list.pop(0)`, which Kimi's templates use.

    They give the namespace a new list. No list ever changes, which the limits rely on.
    """

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node | list[nodes.Node]:
        match node.node:
            case nodes.Call(
                node=nodes.Getattr(
                    node=nodes.Getattr(node=nodes.Name(name=name), attr=attr) as old, attr=method
                ),
                args=[argument],
            ):
                pass
            case _:
                return node
        result: nodes.Expr
        new: nodes.Expr
        if method == "append":
            result, new = nodes.Const(None), nodes.Add(old, nodes.List([argument]))
        elif method == "pop" and argument == nodes.Const(0):
            result = nodes.Getitem(old, argument, "load")
            new = nodes.Getitem(old, nodes.Slice(nodes.Const(1), None, None), "load")
        else:
            return node
        steps = nodes.Assign(node.target, result), nodes.Assign(nodes.NSRef(name, attr), new)
        return [step.set_lineno(node.lineno) for step in steps]


class _PublicNamespace(Namespace):
    """Refuses names such as `__html__`, which code outside the sandbox would look up and call."""

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not have the attribute {name!r}")
        super().__setitem__(name, value)

    def __repr__(self) -> str:
        return "<Namespace>"  # What it holds changes, and so has no weight that could be kept.


def _namespace(*args: Any, **items: Any) -> Namespace:
    namespace = _PublicNamespace()
    for name, value in dict(*args, **items).items():
        _PublicNamespace.__setitem__(namespace, name, value)
    return namespace


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    # jinja2's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(format: str) -> str:
    if re.search(r"%\W*\d{3}", format):
        raise SecurityError("a date may not be padded to such a width")
    return datetime.now().strftime(format)
