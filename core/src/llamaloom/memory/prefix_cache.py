"""Prefix caching: finds the KV cache pages of tokens that ran before."""

import bisect
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field

from .page_table import BLANK_STATE, PAGE_SIZE, PageTable, Prefix, pages_for

_Key = tuple[int, ...]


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
    states: dict[_Key, int] = field(default_factory=dict)
    """Recurrent states, by the tokens that they have seen after this page."""

    def nearest(self, key: _Key) -> "tuple[int, _Node | None]":
        """The child that starts most like `key`, and how far the two agree."""
        if key in self.children:
            return len(key), self.children[key]
        at = bisect.bisect(self.keys, key)
        near = [(common_length(key, own), own) for own in self.keys[max(at - 1, 0) : at + 1]]
        length, best = max(near, default=(0, ()))
        return length, self.children[best] if length else None


class PrefixCache:
    """A radix tree of pages for each cache key. It holds pages and states as a sequence does."""

    def __init__(self, table: PageTable) -> None:
        self._table = table
        self._roots: dict[Hashable, _Node] = {}
        # Least recently used first. A page is always more recent than its children.
        self._nodes: OrderedDict[_Node, None] = OrderedDict()
        self._states: OrderedDict[tuple[_Node, _Key], None] = OrderedDict()

    @property
    def pages(self) -> int:
        return len(self._nodes)

    @property
    def states(self) -> int:
        return len(self._states)

    def find(self, cache_key: Hashable, tokens: Sequence[int]) -> tuple[Prefix, int]:
        """The longest usable start of `tokens`, and how many of them have pages.

        The two differ only where a state or a sliding window must have been kept too.
        """
        if (node := self._roots.get(cache_key)) is None:
            return Prefix(), 0
        path: list[_Node] = []
        matched, kept = 0, (0, node, tuple[int, ...]())
        while True:
            start, key = matched, tuple(tokens[matched : matched + PAGE_SIZE])
            length, child = node.nearest(key)
            matched += length
            for tail in node.states:
                if len(tail) <= length and tail == key[: len(tail)] and start + len(tail) > kept[0]:
                    kept = start + len(tail), node, tail
            if child is None:
                break
            path.append(child)
            if length < PAGE_SIZE:
                break
            node = child
        self._touch(path)
        usable, state = matched, BLANK_STATE
        if windows := self._table.windows:
            usable = windows.usable([node.page for node in path], matched)
        elif self._table.recurrent:
            usable, node, tail = kept
            if usable:
                state = node.states[tail]
                self._states.move_to_end((node, tail))
        return Prefix(usable, tuple(n.page for n in path[: pages_for(usable)]), state), matched

    def add(self, cache_key: Hashable, tokens: Sequence[int], prefix: Prefix) -> None:
        """Cache the pages of `tokens[:prefix.length]`, and its state unless that is blank."""
        if not prefix.length:
            return
        path = [self._roots.setdefault(cache_key, _Node(cache_key))]
        for start, page in zip(range(0, prefix.length, PAGE_SIZE), prefix.pages, strict=True):
            key = tuple(tokens[start : min(start + PAGE_SIZE, prefix.length)])
            path.append(self._child(path[-1], key, page))
        self._touch(path[1:])
        if prefix.state != BLANK_STATE:
            whole = prefix.length // PAGE_SIZE
            node, tail = path[whole], tuple(tokens[whole * PAGE_SIZE : prefix.length])
            if tail not in node.states:
                node.states[tail] = prefix.state
                self._table.states.hold(prefix.state)
            self._states[node, tail] = None
            self._states.move_to_end((node, tail))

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
        for node, tail in list(self._states):
            if node.states[tail] in states:
                self._drop_state(node, tail)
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

    def evict_state(self) -> bool:
        if not self._states:
            return False
        self._drop_state(*next(iter(self._states)))
        return True

    def clear(self) -> None:
        self.evict_until(lambda: False, shared=True)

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
        for tail in list(node.states):
            self._drop_state(node, tail)
        if (parent := node.parent) is None:
            del self._roots[node.key]
            return
        assert isinstance(node.key, tuple)
        del self._nodes[node], parent.children[node.key]
        del parent.keys[bisect.bisect_left(parent.keys, node.key)]
        self._table.allocator.release(node.page)
        if parent.parent is None and not parent.children:
            self._remove(parent)

    def _drop_state(self, node: _Node, tail: _Key) -> None:
        del self._states[node, tail]
        self._table.states.release(node.states.pop(tail))
