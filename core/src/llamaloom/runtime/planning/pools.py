"""Sizes the pools that grow with the slots: recurrent states and sliding windows."""

from dataclasses import dataclass

from ...memory import PAGE_SIZE
from ..attention.base import whole_blocks

_MIN_KEPT_STATES, _MAX_KEPT_STATES = 4, 256
_MIN_STATE_SLOTS = 3  # So that a lone sequence may have four draft tokens.
_KEPT_WINDOWS = 2


@dataclass(frozen=True)
class Pools:
    """The sizes of both pools, for running sequences and for the prefix cache."""

    slots: int
    batch: int
    window: int
    window_bytes: int
    """Of one token, over all sliding window layers."""
    state_bytes: int
    cache_bytes: int
    """The most that the prefix cache may keep."""
    host_bytes: float
    """The host's memory that cached states or windows may take."""
    drafts: bool = False
    """Whether draft tokens are expected, each of which takes a recurrent state."""
    swaps: bool = False
    """Whether the pools hold only what runs, and host memory the rest. That is so on a GPU."""

    @property
    def running_states(self) -> int:
        """Each slot has two: a step reads one and writes another. Drafts use idle slots' states."""
        slots = max(self.slots, _MIN_STATE_SLOTS) if self.drafts else self.slots
        return 2 * slots if self.state_bytes else 0

    @property
    def states(self) -> int:
        kept = self._kept_states if self.state_bytes and not self.swaps else 0
        return self.running_states + kept

    @property
    def swap_states(self) -> int:
        return self._kept_states if self.state_bytes and self.swaps else 0

    def window_cells(self, cells: int) -> int:
        """Cells for the sliding windows and one batch, in a KV cache of `cells`."""
        windows = self.slots + (0 if self.swaps else _KEPT_WINDOWS)
        most = windows * (self.window + 3 * PAGE_SIZE) + self.batch
        return whole_blocks(min(cells, most)) if self.window else 0

    def swap_pages(self, cells: int) -> int:
        if not (self.swaps and self.window_bytes) or self.window_cells(cells) >= cells:
            return 0
        fitting = max(0, min(self.cache_bytes, self.host_bytes)) // self.window_bytes
        return int(min(whole_blocks(cells), fitting)) // PAGE_SIZE

    @property
    def _kept_states(self) -> int:
        fitting = max(_MIN_KEPT_STATES, self.host_bytes / self.state_bytes)
        return int(min(_MAX_KEPT_STATES, self.cache_bytes / self.state_bytes, fitting))
