"""The syntaxes of a tool call's arguments. Each module has one's grammar and its streaming parser.

A grammar allows every spelling of all valid arguments, since a model that is denied the token it
wants writes some other value. It allows nothing else, but for the rules that `ToolSchema` drops.
"""

from collections.abc import Collection, Mapping

from ...errors import ConstraintError
from ...hookspecs import Elements, Keywords, Notation, Tagged
from ...hookspecs.chat import ArgumentSyntax
from ...hookspecs.schemas import Schema
from ..lark import LarkBuilder
from ..scanner import Scanner, Waiting
from ..schemas import MAX_WORK, ToolSchema
from . import elements, json_object, keywords, notation, tagged
from .base import ArgumentGrammar


def argument_rules(
    lark: LarkBuilder, syntax: ArgumentSyntax, tools: Mapping[str, Schema], strict: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """The rule for each tool's arguments, and words for all that is not enforced."""
    rules, loosened, work = dict[str, str](), list[str](), MAX_WORK
    # Strict tools take what work they need. The others share the rest, the smallest first.
    for name in sorted(tools, key=lambda name: (name not in strict, len(str(tools[name])))):
        share = work if name in strict else work // (len(tools) - len(rules))
        schema = ToolSchema(tools[name], strict=name in strict, work=share)
        rules[name] = lark.rule(_grammar(lark, schema, syntax).arguments())
        work -= share - schema.work
        for rule, place in schema.loosened.items():
            if schema.strict:
                raise ConstraintError(
                    f"The schema of the tool {name!r} cannot be enforced at {place}: it has "
                    f"{rule}. Change that, or do not make the tool strict."
                )
            loosened.append(f"{rule} in {name!r}")
    return {name: rules[name] for name in tools}, loosened


def parse_arguments(scan: Scanner, syntax: ArgumentSyntax, schema: ToolSchema) -> Waiting[None]:
    """Add one call's arguments to the scanner's events, as JSON."""
    match syntax:
        case Tagged():
            return tagged.parse(scan, syntax, schema)
        case Elements():
            return elements.parse(scan, syntax, schema)
        case Notation():
            return notation.parse(scan, syntax)
        case Keywords():
            return keywords.parse(scan)
    return json_object.parse(scan)


def _grammar(lark: LarkBuilder, schema: ToolSchema, syntax: ArgumentSyntax) -> ArgumentGrammar:
    match syntax:
        case Tagged():
            return tagged.TaggedGrammar(lark, schema, syntax)
        case Elements():
            return elements.ElementGrammar(lark, schema, syntax)
        case Notation():
            return notation.NotationGrammar(lark, schema, syntax)
        case Keywords():
            return keywords.KeywordGrammar(lark, schema)
    return json_object.JsonGrammar(lark, schema)
