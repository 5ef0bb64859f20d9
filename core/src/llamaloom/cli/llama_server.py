"""What scripts for llama-server say that our options do not: its variables, and its other flags."""

import argparse
import warnings
from collections.abc import Mapping

from ..errors import InputError, LlamaloomWarning
from .flags import refuse, tolerate, tolerate_draft_flags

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

# A flag that ends in = takes a value.
_ALWAYS_SO = """-cb --cont-batching --jinja --embedding --embeddings -kvu --kv-unified --no-warmup
    --n-ctx-cache-auto --log-prefix --log-timestamps"""
_WITHOUT_EFFECT = {
    "requests always run together, in one pool of pages": """-nocb --no-cont-batching -no-kvu
        --no-kv-unified -dt= --defrag-thold= -sps= --slot-prompt-similarity= --swa-full
        --cache-reuse= -ctxcp= --ctx-checkpoints= --swa-checkpoints= --cache-idle-slots
        --no-cache-idle-slots""",
    "it is not supported": """--no-jinja --warmup --props --prio= --poll= -C= --cpu-mask= -Cr=
        --cpu-range= --cpu-strict= -fit= --fit= -fitc= --fit-ctx= --perf --no-perf -dio --direct-io
        --no-direct-io --no-host --log-colors= -lv= --verbosity= --log-verbosity= --tags=
        --sleep-idle-seconds= --reuse-port -bs --backend-sampling""",
}
"""The answers are the same without them."""
_REFUSED = """-sp --special --path= -mu= --model-url= --models-dir=
    --models-preset= --tools= --skip-chat-parsing --reasoning-budget-message="""


def add_flags(parser: argparse.ArgumentParser) -> None:
    tolerate(parser, _ALWAYS_SO)
    for reason, flags in _WITHOUT_EFFECT.items():
        tolerate(parser, flags, reason)
    tolerate_draft_flags(parser)
    refuse(parser, _REFUSED)


def flags_in(environment: Mapping[str, str], parser: argparse.ArgumentParser) -> list[str]:
    """The command line that the variables stand for."""
    actions, flags = parser._option_string_actions, []
    for name, value in environment.items():
        if name not in _VARIABLES and not name.startswith(_PREFIX):
            continue
        denied = name.startswith(_PREFIX + "NO_")
        plain = name.replace("_NO_", "_", denied)
        flag = _VARIABLES.get(plain) or "--" + plain.removeprefix(_PREFIX).lower().replace("_", "-")
        opposite, truth = "--no-" + flag[2:], _TRUTHS.get(value.strip().lower())
        if flag not in actions and opposite not in actions:
            warnings.warn(
                f"{name} has no effect: it is not supported.", LlamaloomWarning, stacklevel=1
            )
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
