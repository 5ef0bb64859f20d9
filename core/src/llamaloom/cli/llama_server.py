"""What scripts for llama-server say that our options do not."""

import argparse

from .flags import refuse, tolerate, tolerate_draft_flags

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
