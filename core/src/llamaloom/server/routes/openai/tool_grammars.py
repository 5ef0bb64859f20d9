"""Turns a custom tool's grammar into a regex, which can constrain a string in any format."""

import json
import re

from ....errors import ConstraintError

MAX_LENGTH = 4096
"""Of the regex, which becomes part of the prompt."""
_MAX_SOURCE, _MAX_DEPTH = 1 << 16, 64
_TOKEN = re.compile(
    r"""(?://|\#).* | ->\s*\w+ | "(?:\\.|[^"\\\n])*"?(?:\.\."[^"\\\n]"|i\b)?
    | /(?:\\.|[^/\\\n])+/?[a-z]*
    | ~\s*\d+(?:\s*\.\.\s*\d+)? | \{\d+(?:,\d*)?\} | [%\w.]+ | \n | \S""",
    re.VERBOSE,
)
_OPERATORS = {"(": "(?:", "[": "(?:", ")": ")", "]": ")?", "|": "|", "?": "?", "*": "*", "+": "+"}
_COMMON = {
    "LF": r"\n",
    "CR": r"\r",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"} | {c: f"\\{c}" for c in r"\^$.|?*+()[]{}"}


def to_pattern(syntax: str, grammar: str) -> str:
    """A JSON Schema's `pattern` for a Lark grammar or a regex. Raises `ConstraintError` if none."""
    if syntax == "lark":
        return f"^{_lark_to_regex(grammar)}$"
    anchored = grammar.endswith("$") and not grammar.replace("\\\\", "").endswith("\\$")
    return f"^(?:{_explicit_dots(grammar[: -1 if anchored else None].removeprefix('^'))})$"


def _lark_to_regex(grammar: str) -> str:
    rules = _read_rules(grammar)
    done: dict[str, str] = {}

    def expand(name: str, within: tuple[str, ...]) -> str:
        if name in within or len(within) > _MAX_DEPTH:
            raise ConstraintError("it is recursive")
        if name not in rules:
            raise ConstraintError(f"{name!r:.40} is not defined or not supported")
        if name not in done:
            regex = ""
            for token in rules[name]:
                atom = _atom(token)
                regex += expand(token, (*within, name)) if atom is None else atom
                if len(regex) > MAX_LENGTH:
                    raise ConstraintError("it is too large")
            done[name] = _grouped(regex)
        return done[name]

    return expand("start", ())


def _read_rules(grammar: str) -> dict[str, list[str]]:
    """The tokens of each rule's and terminal's body."""
    if len(grammar) > _MAX_SOURCE:
        raise ConstraintError("it is too large")
    lines: list[list[str]] = [[]]
    for token in _TOKEN.findall(grammar):
        if token == "\n":
            lines += [[]] if lines[-1] else []
        elif not token.startswith(("//", "#", "->")):
            if token == "|" and not lines[-1] and len(lines) > 1:
                lines.pop()
            lines[-1].append(token)
    rules = {}
    for line in filter(None, lines):
        match line:
            case ["%import", path] if (name := path.removeprefix("common.")) in _COMMON:
                rules[name] = [f"/{_COMMON[name]}/"]
            case [name, ":", *body] | ["?" | "!", name, ":", *body]:
                rules[name.partition(".")[0]] = body
            case _:
                raise ConstraintError(f"{' '.join(line)!r:.40} is not supported")
    return rules


def _atom(token: str) -> str | None:
    """The regex for a token of a rule's body, or None if it should name a rule."""
    if span := re.fullmatch(r'"(.)"\.\."(.)"', token):
        return f"[{re.escape(span[1])}-{re.escape(span[2])}]"
    if quoted := re.fullmatch(r'(".*")(i?)', token):
        try:
            regex = "".join(_ESCAPES.get(one, one) for one in json.loads(quoted[1]))
        except ValueError:
            return None
        return f"(?i:{regex})" if quoted[2] else _grouped(regex)
    if slashed := re.fullmatch(r"/(.+)/(i?)(s?)", token):
        regex = _explicit_dots(slashed[1], newline=bool(slashed[3]))
        return f"(?i:{regex})" if slashed[2] else _grouped(regex)
    if counts := re.fullmatch(r"~\s*(\d+)(?:\s*\.\.\s*(\d+))?", token):
        return f"{{{counts[1]},{counts[2] or counts[1]}}}"
    return token if re.fullmatch(r"\{.+\}", token) else _OPERATORS.get(token)


def _explicit_dots(regex: str, *, newline: bool = False) -> str:
    """Spell `.` as a class, since in a JSON Schema it would not match a carriage return."""
    if len(regex) > MAX_LENGTH:
        raise ConstraintError("it is too large")
    dot = r"[\s\S]" if newline else r"[^\n]"
    parts = re.findall(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]?|.", regex)
    return "".join(dot if part == "." else part for part in parts)


def _grouped(regex: str) -> str:
    return regex if re.fullmatch(r"\\?.", regex) else f"(?:{regex})"
