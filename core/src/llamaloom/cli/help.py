"""A short `--help` for the commands that have many flags, and suggestions for mistyped ones."""

import argparse
from collections.abc import Sequence
from typing import Any

from ..errors import did_you_mean

_COMMON = "--help --help-all --ctx-size --n-gpu-layers --threads"
_ESSENTIAL = {
    "run": """--system-prompt --file --image --interactive --n-predict --temp --json-schema
        --reasoning --offline""",
    "serve": """--config --models-dir --host --port --api-key --keep-alive --models-max
        --parallel""",
}
"""Other commands show all their own flags, and leave out only the groups of `_SHARED`."""
_SHARED = ("loading", "sampling", "downloading", "more of llama.cpp's")
_EXAMPLES = {
    "run": """examples:
  llamaloom run HuggingFaceTB/SmolLM2-360M-Instruct:Q4_K_M "Why is the sky blue?"
  llamaloom run smollm2-360m                 # chat with a model of the cache
  cat report.txt | llamaloom run model.gguf "Summarize:"
""",
    "serve": """examples:
  llamaloom serve                            # every model of the cache, each loaded on demand
  llamaloom serve HuggingFaceTB/SmolLM2-360M-Instruct --port 8000
""",
}


def shorten_help(parser: argparse.ArgumentParser, command: str) -> None:
    """If a command loads a model, move most of its flags from `--help` to `--help-all`."""
    if not any(group.title == "loading" for group in parser._action_groups):
        return
    positionals = [one for one in parser._actions if not one.option_strings]
    parser.usage = " ".join(["%(prog)s", *map(_in_usage, positionals), "[flags]"])
    parser.add_argument("--help-all", action="help", help="list every flag")
    short = _ShortHelp(["-h", "--help"], argparse.SUPPRESS, nargs=0, const=command)
    parser._option_string_actions.update(dict.fromkeys(short.option_strings, short))


def refuse_unknown(parser: argparse.ArgumentParser, unknown: Sequence[str]) -> None:
    if not unknown:
        return
    flag = next((word.partition("=")[0] for word in unknown if word.startswith("-")), None)
    if flag is None:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    actions = parser._option_string_actions
    shown = [name for name, action in actions.items() if action.help != argparse.SUPPRESS]
    begun = [name for name in shown if name.startswith(flag)] if len(flag) > 3 else []
    hint = f" Did you mean {min(begun, key=len)!r}?" if begun else did_you_mean(flag, shown)
    parser.error(f"there is no flag {flag}.{hint}")


def _in_usage(action: argparse.Action) -> str:
    name = str(action.metavar or action.dest)
    return f"[{name}]" if action.nargs == "?" else name


class _ShortHelp(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        essential = {*_COMMON.split(), *_ESSENTIAL.get(self.const, "").split()}
        flags = [
            action
            for group in parser._action_groups
            for action in group._group_actions
            if not action.option_strings
            or essential & {*action.option_strings}
            or not (self.const in _ESSENTIAL or group.title in _SHARED)
        ]
        formatter = parser._get_formatter()
        formatter.add_usage(parser.usage, [], [])
        formatter.add_text((parser.description or "").partition("\n\n")[0])
        formatter.start_section("the main arguments")
        formatter.add_arguments(flags)
        formatter.end_section()
        print(formatter.format_help(), _EXAMPLES.get(self.const, ""), sep="\n", end="")
        parser.exit()
