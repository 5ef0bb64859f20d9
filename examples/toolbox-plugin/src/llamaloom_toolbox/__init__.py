"""One small example of each hook that adds to llamaloom's interfaces and to its conversion."""

from llamaloom.hookspecs import Spec, hookimpl

LLAMALOOM_CONTRACT = 2


@hookimpl
def llamaloom_drafters():
    return [Spec("predicted", f"{__name__}.drafter:PredictedOutput")]


@hookimpl
def llamaloom_commands():
    return [Spec("count-tokens", f"{__name__}.command:CountTokens")]


@hookimpl
def llamaloom_routes():
    return [Spec("/v1/translations", f"{__name__}.route:Translation")]


@hookimpl
def llamaloom_chat_templates():
    return [Spec("rwkv-world", f"{__name__}.rwkv:WorldTemplate")]


@hookimpl
def llamaloom_tokenizer_converters():
    return [Spec("rwkv-world", f"{__name__}.rwkv:WorldConverter")]
