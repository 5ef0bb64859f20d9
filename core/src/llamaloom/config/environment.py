"""Reads options from llama.cpp's LLAMA_ARG_* variables."""

import argparse
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from ..errors import InputError, warn
from .command_line import add_options, given_options

_PREFIX = "LLAMA_ARG_"
_VARIABLES = {
    "LLAMA_API_KEY": "--api-key",
    "LLAMA_LOG_FILE": "--log-file",
    "LLAMA_OFFLINE": "--offline",
    "LLAMA_CHAT_TEMPLATE_KWARGS": "--chat-template-kwargs",
    "LLAMA_ARG_BATCH": "--batch-size",
    "LLAMA_ARG_UBATCH": "--ubatch-size",
    "LLAMA_ARG_N_PARALLEL": "--parallel",
    "LLAMA_ARG_ROPE_SCALING_TYPE": "--rope-scaling",
    "LLAMA_ARG_ENDPOINT_METRICS": "--metrics",
    "LLAMA_ARG_ENDPOINT_SLOTS": "--slots",
    "LLAMA_ARG_ENDPOINT_PROPS": "--props",
    "LLAMA_ARG_STATIC_PATH": "--path",
    "LLAMA_ARG_THINK": "--reasoning-format",
    "LLAMA_ARG_THINK_BUDGET": "--reasoning-budget",
}
"""Any other with the prefix is named after its flag."""
_TRUTHS = dict.fromkeys(("1", "true", "on", "yes", "enabled"), True)
_TRUTHS |= dict.fromkeys(("0", "false", "off", "no", "disabled"), False)


def options_in_environment(models: Sequence[type[BaseModel]]) -> dict[str, Any]:
    """Those of these models, still unchecked."""
    if not any(name.startswith("LLAMA_") for name in os.environ):
        return {}
    add_options(parser := argparse.ArgumentParser(exit_on_error=False), "", models)
    try:
        return given_options(parser.parse_args(flags_in(os.environ, parser, whole=False)), models)
    except argparse.ArgumentError as error:
        raise InputError(f"A {_PREFIX}* variable is wrong: {error}.") from None


def flags_in(
    environment: Mapping[str, str], parser: argparse.ArgumentParser, *, whole: bool = True
) -> list[str]:
    """The command line that the variables stand for.

    Unless the parser is the `whole` of the server's, those that it lacks may be meant for that.
    """
    actions, flags = parser._option_string_actions, []
    for name, value in environment.items():
        if name not in _VARIABLES and not name.startswith(_PREFIX):
            continue
        denied = name.startswith(_PREFIX + "NO_")
        plain = name.replace("_NO_", "_", denied)
        flag = _VARIABLES.get(plain) or "--" + plain.removeprefix(_PREFIX).lower().replace("_", "-")
        opposite, truth = "--no-" + flag[2:], _TRUTHS.get(value.strip().lower())
        if flag not in actions and opposite not in actions:
            if whole:
                warn(f"{name} has no effect: there is no flag {flag}.")
        elif not value and flag != "--api-key":  # An empty key must not open the server.
            continue
        elif flag in actions and actions[flag].nargs != 0 and not denied:
            said = {True: "on", False: "off", None: value}[truth if actions[flag].nargs else None]
            flags.append(f"{flag}={said}")
        elif truth is None:
            raise InputError(f"{name} is {value!r:.40}. Set it to 1 or 0.")
        elif (chosen := flag if truth != denied else opposite) in actions:
            flags.append(chosen)
    return flags
