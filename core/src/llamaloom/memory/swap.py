"""Swapping: blocks that only the prefix cache needs leave a GPU's pool for host memory."""

from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from .block_allocator import BlockAllocator


class Transfer(NamedTuple):
    """The functions that copy physical blocks to host memory, and those copies back."""

    download: Callable[[Sequence[int]], Sequence[Any]]
    upload: Callable[[Sequence[int], Sequence[Any]], None]


class SwappingPool:
    """Maps each logical block to a physical block, or else to a copy in host memory."""

    transfer: Transfer
    """The owner of the pool's tensors sets it."""

    def __init__(self, capacity: int) -> None:
        self.allocator = BlockAllocator(capacity)
        self._physical: dict[int, int] = {}  # By logical block.
        self.swapped: dict[int, Any] = {}
        """The host's copy of each logical block that has no physical one."""

    def physical(self, blocks: Iterable[int]) -> list[int]:
        return [self._physical[block] for block in blocks]

    def logical(self, physical: Container[int]) -> set[int]:
        return {block for block, own in self._physical.items() if own in physical}

    def _swap_out(self, blocks: Sequence[int]) -> None:
        if blocks:
            self.swapped.update(
                zip(blocks, self.transfer.download(self.physical(blocks)), strict=True)
            )
            for block in blocks:
                self.allocator.release(self._physical.pop(block))

    def _swap_in(self, blocks: Sequence[int]) -> None:
        """The caller has made room. If the copying fails, the blocks stay swapped out."""
        if not blocks:
            return
        targets = [self.allocator.take() for _ in blocks]
        try:
            self.transfer.upload(targets, [self.swapped[block] for block in blocks])
        except BaseException:
            for target in targets:
                self.allocator.release(target)
            raise
        for block, target in zip(blocks, targets, strict=True):
            self._physical[block] = target
            del self.swapped[block]

    def _drop(self, block: int) -> None:
        self.swapped.pop(block, None)
        if block in self._physical:
            self.allocator.release(self._physical.pop(block))
