"""ggml's CPU library, in the variant that suits this machine."""

from pathlib import Path

from llamaloom.hookspecs import Backend


class CpuBackend(Backend):
    native = Path(__file__).with_name("native")
