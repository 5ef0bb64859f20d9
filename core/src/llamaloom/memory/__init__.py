"""The paged KV cache's bookkeeping: page table, prefix cache and sliding windows. No tensors."""

from .batch import Batch, Embedded, PreparedBatch
from .compaction import PhysicalPageMap
from .page_table import BLANK_STATE, PAGE_SIZE, PageTable, Prefix, pages_for
from .prefix_cache import Miss, PrefixCache, common_length
from .sliding_window import SlidingWindowPool
from .state_pool import StatePool
from .swap import Transfer

__all__ = [
    "BLANK_STATE",
    "PAGE_SIZE",
    "Batch",
    "Embedded",
    "Miss",
    "PageTable",
    "PhysicalPageMap",
    "Prefix",
    "PrefixCache",
    "PreparedBatch",
    "SlidingWindowPool",
    "StatePool",
    "Transfer",
    "common_length",
    "pages_for",
]
