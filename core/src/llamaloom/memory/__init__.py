"""Where each sequence's tokens live in the pool. Bookkeeping only: no tensor is touched."""

from .batch import Batch, Step
from .pages import PAGE_SIZE, PageTable, Prefix, pages_for
from .prefixes import PrefixCache, common_length

__all__ = [
    "PAGE_SIZE",
    "Batch",
    "PageTable",
    "Prefix",
    "PrefixCache",
    "Step",
    "common_length",
    "pages_for",
]
