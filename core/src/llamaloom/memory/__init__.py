"""Where each sequence's tokens live in the KV pool. Bookkeeping only: no tensor is touched."""

from .batch import Batch, Step
from .pages import PAGE_SIZE, PageTable

__all__ = ["PAGE_SIZE", "Batch", "PageTable", "Step"]
