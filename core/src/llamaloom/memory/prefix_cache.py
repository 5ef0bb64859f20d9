"""Prefix caching: finds the KV cache pages of tokens that ran before."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from .checkpoint import MAX_CHECKPOINTS, Checkpoint
from .page_table import BLANK_STATE, PAGE_SIZE, PageTable, Prefix, pages_for

_Key = tuple[int, ...]
Miss = Literal["new", "differs", "evicted"]
"""Why a prompt's next token has no page."""


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


@dataclass(eq=False)
class _Node:
    """A page, under the page before it. Only a full one has children."""

    key: Hashable
    """Its tokens, or the cache key if this is a root."""
    page: int = -1
    parent: "_Node | None" = None
    children: "dict[_Key, _Node]" = field(default_factory=dict)
    keys: list[_Key] = field(default_factory=list)
    """The children's, sorted. None is the start of another."""
    checkpoints: dict[_Key, Checkpoint] = field(default_factory=dict)
    """By the tokens that they have seen after this page."""
    evicted: _Key = ()
    """The key of the child that it lost last."""

    def nearest(self, key: _Key) -> "tuple[int, _Node | None]":
        """The child that starts most like `key`, and how far the two agree."""
        if key in self.children:
            return len(key), self.children[key]
        at = bisect.bisect(self.keys, key)
        near = [(common_length(key, own), own) for own in self.keys[max(at - 1, 0) : at + 1]]
        length, best = max(near, default=(0, ()))
        return length, self.children[best] if length else None

    def last_pages(self, count: int) -> list[int]:
        """Its page and those before it, `count` in all."""
        pages, node = list[int](), self
        while node.parent and len(pages) < count:
            pages.append(node.page)
            node = node.parent
        return pages

    def checkpoints_within(self, key: _Key) -> list[Checkpoint]:
        """Those that have seen a start of `key` after this page, in their order."""
        tails = sorted(tail for tail in self.checkpoints if tail == key[: len(tail)])
        return [self.checkpoints[tail] for tail in tails]


class PrefixCache:
    """A radix tree of pages for each cache key. It holds pages and states as a sequence does."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self._roots: dict[Hashable, _Node] = {}
        # Least recently used first. A page is always more recent than its children.
        self._nodes: OrderedDict[_Node, None] = OrderedDict()
        self._checkpoints: dict[Checkpoint, tuple[_Node, _Key]] = {}
        self._requests = 0  # The clock by which checkpoints age.

    @property
    def pages(self) -> int:
        return len(self._nodes)

    @property
    def states(self) -> int:
        return len(self._checkpoints) if self._table.recurrent else 0

    def find(self, cache_key: Hashable, tokens: Sequence[int]) -> tuple[Prefix, int]:
        """The longest usable start of `tokens`, and how many of them have pages.

        The two differ only where a state or a sliding window must have been kept too.
        """
        path, matched = self._match(cache_key, tokens)
        self._touch(path[1:])
        pages, usable, state = [node.page for node in path[1:]], matched, BLANK_STATE
        if windows := self._table.windows:
            usable = windows.usable(pages, matched)
        elif self._table.recurrent:
            last = [Checkpoint(0), *_checkpoints_on(path, tokens, matched)][-1]
            usable, state = last.length, last.state
        return Prefix(usable, tuple(pages[: pages_for(usable)]), state), matched

    def explain(self, cache_key: Hashable, tokens: Sequence[int]) -> tuple[int, Miss]:
        """How many of `tokens` have pages, and why no more do."""
        path, matched = self._match(cache_key, tokens)
        if not path or matched == len(tokens):
            return matched, "new"
        whole, seen = divmod(matched, PAGE_SIZE)
        node, key = path[whole], tuple(tokens[matched - seen : matched - seen + PAGE_SIZE])
        if common_length(node.evicted, key) > seen:
            return matched, "evicted"
        others = any(len(own) > seen and own[:seen] == key[:seen] for own in node.keys)
        return matched, "differs" if others else "new"

    def add(
        self,
        cache_key: Hashable,
        tokens: Sequence[int],
        prefix: Prefix,
        checkpoints: Collection[int] = (),
        fallbacks: Container[int] = (),
    ) -> None:
        """Cache the pages of `tokens[:prefix.length]`, and keep checkpoints at these lengths.

        A recurrent model can have one only at the prefix's end. Those that are also among
        `fallbacks` are evicted early.
        """
        if not prefix.length:
            return
        path = [self._roots.setdefault(cache_key, _Node(cache_key))]
        for start, page in zip(range(0, prefix.length, PAGE_SIZE), prefix.pages, strict=True):
            key = tuple(tokens[start : min(start + PAGE_SIZE, prefix.length)])
            path.append(self._child(path[-1], key, page))
        self._touch(path[1:])
        if not self._table.windows:
            checkpoints = {prefix.length} & {*checkpoints} if prefix.state != BLANK_STATE else ()
        for length in sorted(checkpoints):
            node, seen = path[length // PAGE_SIZE], length % PAGE_SIZE
            if (tail := tuple(tokens[length - seen : length])) not in node.checkpoints:
                node.checkpoints[tail] = Checkpoint(length, prefix.state)
                self._checkpoints[node.checkpoints[tail]] = node, tail
                self._table.states.hold(prefix.state)
            node.checkpoints[tail].fallback &= length in fallbacks
            node.checkpoints[tail].used = self._requests
        if checkpoints:
            self._appraise(list(_checkpoints_on(path, tokens, prefix.length)))

    def resume(
        self, cache_key: Hashable, tokens: Sequence[int], length: int, wanted: Collection[int]
    ) -> None:
        """Note that a request starts after `length` cached tokens, and needs checkpoints `wanted`.

        The others that it has passed become fallbacks, so a long chat holds only a few. Those
        before the first that it wants are in the opening that chats share, and keep their rank.
        """
        self._requests += 1
        path, matched = self._match(cache_key, tokens[:length])
        passed, opening = list(_checkpoints_on(path, tokens, matched)), min(wanted, default=0)
        for checkpoint in passed:
            if checkpoint.length in wanted or checkpoint.length == length:
                checkpoint.fallback = False
            elif checkpoint.length > opening:
                checkpoint.fallback = True
            if not checkpoint.fallback:
                checkpoint.used = self._requests
        self._appraise(passed)

    def forget(self, cache_key: Hashable, tokens: Sequence[int]) -> None:
        """Drop the pages of a prefix that no other cached prefix extends."""
        path, node = [], self._roots.get(cache_key)
        for start in range(0, len(tokens), PAGE_SIZE):
            key = tuple(tokens[start : start + PAGE_SIZE])
            length, node = node.nearest(key) if node else (0, None)
            if node is None or node.key != key[:length]:
                break
            path.append(node)
        while path and not path[-1].children:
            self._remove(path.pop())

    def discard(self, pages: Container[int], states: Container[int]) -> None:
        """Drop these pages and recurrent states, and every page that follows one of the pages."""
        for checkpoint in list(self._checkpoints) if self._table.recurrent else ():
            if checkpoint.state in states:
                self._drop(checkpoint)
        dropped = set[_Node]()
        for node in reversed(self._nodes):
            if node.page in pages or node.parent in dropped:
                dropped.add(node)
        for node in [node for node in self._nodes if node in dropped]:
            self._remove(node)

    def evict_until(self, enough: Callable[[], bool], *, shared: bool = False) -> bool:
        """Free the least recently used pages that no sequence holds. With `shared`, evict any."""
        ref_count, nodes, passed = self._table.allocator.ref_count, self._nodes, list[_Node]()
        while not (done := enough()) and len(passed) < len(nodes):
            node = next(iter(nodes))
            if not node.children and (shared or ref_count(node.page) == 1):
                self._remove(node)
                continue
            nodes.move_to_end(node)  # So that each is looked at once.
            passed.append(node)
        for node in reversed(passed):
            nodes.move_to_end(node, last=False)
        return done

    def evict_checkpoint(self) -> bool:
        """Drop the checkpoint with the lowest priority, if there is any."""
        if not self._checkpoints:
            return False
        self._drop(min(self._checkpoints, key=self._priority))
        return True

    def clear(self) -> None:
        self.evict_until(lambda: False, shared=True)

    def _match(self, cache_key: Hashable, tokens: Sequence[int]) -> tuple[list[_Node], int]:
        """The root and the pages that agree with `tokens`, and for how many tokens they do."""
        path, matched, node = list[_Node](), 0, self._roots.get(cache_key)
        while node:
            path.append(node)
            if matched % PAGE_SIZE:
                break
            length, node = node.nearest(tuple(tokens[matched : matched + PAGE_SIZE]))
            matched += length
        return path, matched

    def _priority(self, checkpoint: Checkpoint) -> tuple[bool, float]:
        return checkpoint.priority(self._requests)

    def _appraise(self, checkpoints: list[Checkpoint]) -> None:
        """Update what the checkpoints along one prefix save, and the order of sliding windows."""
        before = 0
        for checkpoint in checkpoints:
            if not checkpoint.fallback:
                checkpoint.saves, before = checkpoint.length - before, checkpoint.length
        if not (windows := self._table.windows):
            return
        ranked, kept = sorted(self._checkpoints, key=self._priority, reverse=True), list[int]()
        for rank, checkpoint in enumerate(ranked):
            # The window of its page's start serves a prompt that finds another copy of that page.
            (node, tail), whole = self._checkpoints[checkpoint], checkpoint.length // PAGE_SIZE
            pages = node.last_pages(whole - windows.first_page(whole * PAGE_SIZE))
            if rank >= MAX_CHECKPOINTS or not windows.holds(pages):
                self._drop(checkpoint)
                continue
            kept += pages
            if tail and (child := node.nearest(tail)[1]):
                kept.append(child.page)
        windows.keep(kept)

    def _child(self, parent: _Node, key: _Key, page: int) -> _Node:
        length, near = parent.nearest(key)
        if near and length == len(key):
            windows = self._table.windows
            if near.key == key and windows and windows.holds([page]) > windows.holds([near.page]):
                self._table.allocator.hold(page)
                self._table.allocator.release(near.page)
                near.page = page
            return near
        child = parent.children[key] = _Node(key, page, parent)
        bisect.insort(parent.keys, key)
        self._table.allocator.hold(page)
        if near and near.key == key[:length]:  # It was only a start of the new one.
            self._remove(near)
        return child

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._nodes[node] = None
            self._nodes.move_to_end(node)

    def _remove(self, node: _Node) -> None:
        for checkpoint in list(node.checkpoints.values()):
            self._drop(checkpoint)
        if (parent := node.parent) is None:
            del self._roots[node.key]
            return
        assert isinstance(node.key, tuple)
        parent.evicted = node.key
        del self._nodes[node], parent.children[node.key]
        del parent.keys[bisect.bisect_left(parent.keys, node.key)]
        self._table.allocator.release(node.page)
        if parent.parent is None and not parent.children:
            self._remove(parent)

    def _drop(self, checkpoint: Checkpoint) -> None:
        node, tail = self._checkpoints.pop(checkpoint)
        del node.checkpoints[tail]
        self._table.states.release(checkpoint.state)


def _checkpoints_on(path: list[_Node], tokens: Sequence[int], length: int) -> Iterator[Checkpoint]:
    """The checkpoints within the first `length` of `tokens`, whose root and pages are `path`."""
    for start, node in zip(range(0, length + 1, PAGE_SIZE), path, strict=False):
        if node.checkpoints:
            yield from node.checkpoints_within(
                tuple(tokens[start : min(start + PAGE_SIZE, length)])
            )
