"""The llama.cpp flags that have no option here, and whether each is ignored or refused.

A flag that ends in = takes a value. A command that has a flag of the same name keeps its own.
"""

import argparse
import math
from collections.abc import Mapping
from typing import Any

from .. import __version__
from ..errors import UnsupportedError, warn

_ALWAYS_SO = """--jinja -kvu --kv-unified --no-warmup --no-log-jsonl --no-escape --perf --simple-io
    -ndio --no-direct-io --no-skip-chat-parsing --reasoning-preserve"""
_ALWAYS_SO_IN_SERVER = """-cb --cont-batching --embedding --embeddings --n-ctx-cache-auto
    --log-prefix --log-timestamps --models-autoload -no-ag --no-agent --no-ui-mcp-proxy
    --no-webui-mcp-proxy --no-cors-credentials"""
_NGRAMS = " ".join(
    f"--spec-ngram-{kind}-{size}="
    for kind in ("simple", "map-k", "map-k4v")
    for size in ("size-n", "size-m", "min-hits")
)
_WITHOUT_EFFECT = {
    "continuous batching and one paged KV cache are always on": """-nocb --no-cont-batching -no-kvu
        --no-kv-unified --kv-unified-per-slot= -dt= --defrag-thold= -sps= --slot-prompt-similarity=
        --cache-reuse= -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cpent= -cms=
        --checkpoint-every-n-tokens= --checkpoint-min-step= --cache-idle-slots
        --no-cache-idle-slots""",
    "threads take the affinity and priority of the process, so use taskset and nice": """-C= -Cr=
        -Cb= -Crb= --cpu-mask= --cpu-range= --cpu-strict= --prio= --poll= --cpu-mask-batch=
        --cpu-range-batch= --cpu-strict-batch= --prio-batch= --poll-batch=""",
    "a draft model runs on the model's threads": """-td= --threads-draft= --spec-draft-threads=
        -tbd= --threads-batch-draft= --spec-draft-threads-batch= -Cd= --cpu-mask-draft=
        --spec-draft-cpu-mask= -Crd= --cpu-range-draft= --spec-draft-cpu-range= --cpu-strict-draft=
        --spec-draft-cpu-strict= --prio-draft= --spec-draft-prio= --poll-draft= --spec-draft-poll=
        -Cbd= --cpu-mask-batch-draft= --spec-draft-cpu-mask-batch= --cpu-strict-batch-draft=
        --spec-draft-cpu-strict-batch= --prio-batch-draft= --spec-draft-prio-batch=
        --poll-batch-draft= --spec-draft-poll-batch=""",
    "-ngld, -devd and -cd are the options of a draft model": """-ctkd= --cache-type-k-draft=
        --spec-draft-type-k= -ctvd= --cache-type-v-draft= --spec-draft-type-v= -otd=
        --override-tensor-draft= --spec-draft-override-tensor= -cmoed --cpu-moe-draft
        --spec-draft-cpu-moe -ncmoed= --n-cpu-moe-draft= --spec-draft-n-cpu-moe=
        --spec-draft-ncmoe= --spec-draft-n-ubatch= --spec-draft-sampling=
        --spec-draft-backend-sampling --no-spec-draft-backend-sampling""",
    "the length of a draft follows its measured cost and success": """--draft-min= --draft-n-min=
        --spec-draft-n-min= --draft-p-min= --spec-draft-p-min= --draft-p-split=
        --spec-draft-p-split=""",
    "-md, --mtp, --lookup and --drafter choose drafters": f"""--spec-type= --spec-default {_NGRAMS}
        --spec-ngram-mod-n-min= --spec-ngram-mod-n-max= --spec-ngram-mod-n-match=
        --spec-ngram-size-n= --spec-ngram-size-m= --spec-ngram-min-hits=""",
    "only -ngl auto and -c 0 are fitted to the memory": "-fit= --fit= -fitc= --fit-ctx=",
    "-ot, -ncmoe and --mmproj-offload place the weights": """--no-host -ncffn= --n-cpu-ffn=
        --moe-cache-mib= --moe-cache-cpu-share= -mmdev= --mmproj-device=""",
    "--image-max-tokens limits the work for an image": "--mtmd-batch-max-tokens=",
    "files are mapped, or with --no-mmap read, through the page cache": """-dio --direct-io -lzm=
        --lazy-mode=""",
    "the samplers run on the CPU": "-bs --backend-sampling",
    "the first request warms the model up": "--warmup",
    "templates are always Jinja": "--no-jinja",
    "messages go to standard error, in one plain form": """-v --verbose --log-verbose -lv=
        --verbosity= --log-verbosity= --log-disable --log-file= --log-colors= --log-jsonl -co=
        --color= --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --no-perf -ptc=
        --print-token-count=""",
    "`llamaloom tokenize` shows a text's tokens": "--verbose-prompt",
    "no property can be changed while the server runs": "--props",
    "a model is listed by its names alone": "--tags=",
    "--keep-alive, --models-memory and --models-max unload models": """--sleep-idle-seconds=
        --models-memory-margin=""",
    "a model is loaded when a request names it": "--no-models-autoload",
    "one process serves a port, and --ray makes replicas": "--reuse-port",
    "an allowed origin may use every method and header": "--cors-methods= --cors-headers=",
    "the page keeps its settings in the browser": """--ui-config= --ui-config-file= --webui-config=
        --webui-config-file=""",
}
"""The answers are the same without them."""
_REFUSED = {
    "Download the file and give -m, or name a repository with -hf": """-mu= --model-url= -dr=
        --docker-repo=""",
    "Download the file, and give --mmproj": "-mmu= --mmproj-url=",
    "It stands for a model, so name that with -hf": """--embd-gemma-default --fim-qwen-1.5b-default
        --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec
        --fim-qwen-30b-default --gpt-oss-20b-default --gpt-oss-120b-default
        --vision-gemma-4b-default --vision-gemma-12b-default""",
    "Models here read text and images, and write text": """--audio= --video= -mv= --model-vocoder=
        -hfv= -hfrv= --hf-repo-v= -hffv= --hf-file-v= --tts-use-guide-tokens --tts-lang=
        --tts-voice= --video-fps= --video-timestamp-interval= --video-ffmpeg-dir=""",
    "Use `llamaloom batched-bench`": "--spec-synth-len= --spec-synth-rates=",
    "Prompts are never logged": "--log-prompts-dir=",
    "Pages send a key, and no cookies": "--cors-credentials",
    "Name each host with --media-host": "--media-allow-private-urls",
    "To be reached from elsewhere, use --host, --api-key and a proxy": "--connect --connect-code=",
    "Lookup learns from each request's own text. For a corpus, use -lcs": """-lcd=
        --lookup-cache-dynamic=""",
    "An answer's text has no control tokens. /completion has them in `tokens`": "-sp --special",
    "Use --reasoning-format none, or /apply-template and /completion": "--skip-chat-parsing",
    "--reasoning-budget forces only the closing mark": "--reasoning-budget-message=",
    "Leave the reasoning out of the messages that you send": "--no-reasoning-preserve",
    "Use --rope-scaling for a longer context": "-gan= --grp-attn-n= -gaw= --grp-attn-w=",
    "Texts are read as they are, so write the characters themselves": "-e --escape",
    "Give a text with -f": "-bf= --binary-file=",
    "Serve your files from a proxy, and give --no-ui": "--path=",
    "Describe the models in a TOML file, for --config": "--models-preset=",
    "The page's tools are those of the servers in --mcp-config": """--tools= -ag --agent
        --ui-mcp-proxy --webui-mcp-proxy --mcp-servers-json= --tools-runtime=
        --allow-unauthenticated-tools --ui-mcp-proxy-allow-private-urls""",
    "Use --help": "--completion-bash",
    "`pip show llamaloom` names the licence": "--license",
    "`llamaloom list` lists the models": "-cl --cache-list",
}
_LOAD_MODES = ("auto", "none", "mmap", "mlock", "mmap+mlock")
_HIDDEN: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}


def add_flags(parser: argparse.ArgumentParser, *, server: bool = False) -> None:
    """For a command that runs a model, after its own."""
    add = parser.add_argument_group("more of llama.cpp's").add_argument
    add("--usage", action="help", help=argparse.SUPPRESS)
    add("--version", action="version", version=f"llamaloom {__version__}")
    add("--list-devices", action=_ListDevices, nargs=0, help="print the names for --device")
    unset: dict[str, Any] = {"default": argparse.SUPPRESS}
    summary = "stretch the context N times"
    add("--rope-scale", dest="rope_freq_scale", type=_inverse, metavar="N", help=summary, **unset)
    summary = "--mmap and --mlock in one"
    add("-lm", "--load-mode", action=_LoadMode, choices=_LOAD_MODES, help=summary, **unset)
    tolerate(parser, f"{_ALWAYS_SO} {_ALWAYS_SO_IN_SERVER}" if server else _ALWAYS_SO)
    for reason, flags in _WITHOUT_EFFECT.items():
        tolerate(parser, flags, reason)
    refuse(parser, _REFUSED)


def tolerate(parser: argparse.ArgumentParser, flags: str, reason: str | None = None) -> None:
    """Flags that change no result. With no reason to warn of, they ask for what is always so."""
    _add_hidden(parser, flags, _Idle, reason)


def refuse(parser: argparse.ArgumentParser, flags_by_advice: Mapping[str, str]) -> None:
    for advice, flags in flags_by_advice.items():
        _add_hidden(parser, flags, _Refused, advice)


def _add_hidden(
    parser: argparse.ArgumentParser, flags: str, action: type[argparse.Action], const: str | None
) -> None:
    for flag in flags.split():
        name, values = flag.rstrip("="), None if flag.endswith("=") else 0
        if name not in parser._option_string_actions:
            parser.add_argument(name, action=action, nargs=values, const=const, **_HIDDEN)


def _inverse(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return 1 / float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


class _Idle(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if self.const:
            warn(f"{flag} has no effect: {self.const}.")


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        raise UnsupportedError(f"{flag} is not supported. {self.const}.")


class _LoadMode(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, mode: Any, flag: str | None = None) -> None:
        namespace.use_mmap, namespace.use_mlock = mode not in ("none", "mlock"), "mlock" in mode


class _ListDevices(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        from .plugins import show_backends

        parser.exit(0 if show_backends() else 1)
