"""Proves a model family right, on a tiny random model. It needs torch and transformers."""

from .checking import Mismatch, check_family
from .checkpoints import tiny_config

__all__ = ["Mismatch", "check_family", "tiny_config"]
