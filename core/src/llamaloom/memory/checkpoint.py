"""Checkpoints: the positions from which a recurrent or sliding-window model can resume."""

from dataclasses import dataclass

from .page_table import BLANK_STATE

MAX_CHECKPOINTS = 256
_FALLBACK_WORTH = 16  # In tokens. It may save hundreds, but most are never used.


@dataclass(eq=False)
class Checkpoint:
    """A cached position with its recurrent state, or whose sliding window is kept."""

    length: int
    state: int = BLANK_STATE
    fallback: bool = True
    """No prompt is expected to resume here. It limits the loss if one diverges by surprise."""
    saves: int = 0
    """The tokens since the last checkpoint before it that is no fallback."""
    used: int = 0
    """The number of the latest request that had a use for it."""

    def priority(self, latest: int) -> tuple[bool, float]:
        """The lowest is evicted first: the fewest tokens saved, divided by the requests since.

        So many short requests do not push a long prompt's checkpoints out. Those of the latest
        request come last.
        """
        worth, age = _FALLBACK_WORTH if self.fallback else self.saves, latest - self.used
        return not (age or self.fallback), worth / (1 + age)
