"""Finds a disk cache's segments by their tokens, through a chain of page hashes."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

from ...memory import PAGE_SIZE, common_length, pages_for
from .segment import Kind, Namespace, SegmentHeader

_Tokens = tuple[int, ...]


class Page(NamedTuple):
    """Up to a page of tokens, and the hash of all the pages before them."""

    parent: str
    tokens: _Tokens

    @property
    def hash(self) -> str:
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:32]


class Hit(NamedTuple):
    """Consecutive tokens that a segment has."""

    name: str
    offset: int
    """Of the first one, within the segment."""
    length: int


class Resumption(NamedTuple):
    """The longest start of some tokens that the segments can restore, and from which."""

    length: int
    matched: int
    """How many tokens have pages. This is more if a state or a sliding window is missing."""
    hits: dict[Kind, list[Hit]]
    """For each kind of page, one for each from the namespace's `first_page` on."""
    state: str | None

    @property
    def names(self) -> list[str]:
        """Its segments, each after those that it depends on."""
        names = [hit.name for hit in (*self.hits["full"], *self.hits.get("window", ()))]
        return [*dict.fromkeys(names), *([self.state] if self.state else [])]


def paged(tokens: Sequence[int], parent: str = "") -> list[Page]:
    """Divide tokens into pages. The last is never whole, and may be empty."""
    pages = []
    for start in range(0, len(tokens) + 1, PAGE_SIZE):
        pages.append(page := Page(parent, tuple(map(int, tokens[start : start + PAGE_SIZE]))))
        parent = page.hash
    return pages


class SegmentIndex:
    """The pages and recurrent states that segments hold."""

    def __init__(self) -> None:
        self.headers: dict[str, SegmentHeader] = {}
        # By a page's parent and then by its tokens: the segments that have it, and at what offset.
        self._trees: dict[tuple[Namespace, Kind], dict[str, dict[_Tokens, dict[str, int]]]] = {}

    @property
    def namespaces(self) -> list[Namespace]:
        return [namespace for namespace, kind in self._trees if kind == "full"]

    def add(self, name: str, header: SegmentHeader) -> None:
        self.headers[name] = header
        tree = self._trees.setdefault((header.namespace, header.kind), {})
        for offset, page in _pages_of(header):
            tree.setdefault(page.parent, {}).setdefault(page.tokens, {})[name] = offset

    def remove(self, name: str) -> None:
        if (header := self.headers.pop(name, None)) is None:
            return
        tree = self._trees[header.namespace, header.kind]
        for _, page in _pages_of(header):
            siblings = tree[page.parent]
            del siblings[page.tokens][name]
            if not siblings[page.tokens]:
                del siblings[page.tokens]
            if not siblings:
                del tree[page.parent]
        if not tree:
            del self._trees[header.namespace, header.kind]

    def following(self, namespace: Namespace, kind: Kind, parent: str) -> list[_Tokens]:
        """The tokens of each page that follows a hash."""
        return list(self._trees.get((namespace, kind), {}).get(parent, ()))

    def nearest(self, namespace: Namespace, kind: Kind, page: Page) -> Hit | None:
        """The stored page that starts most like this one, and how far they agree."""
        siblings, best = self._trees.get((namespace, kind), {}).get(page.parent, {}), page.tokens
        if best not in siblings:
            alike = (own for own in siblings if own[:1] == page.tokens[:1])
            best = max(alike, key=lambda own: common_length(own, page.tokens), default=())
        length = common_length(best, page.tokens)
        return Hit(*next(iter(siblings[best].items())), length) if length else None

    def state(self, namespace: Namespace, last: Page) -> str | None:
        """The segment with the recurrent state after this last, partial page."""
        siblings = self._trees.get((namespace, "state"), {}).get(last.parent, {})
        return next(iter(siblings.get(last.tokens, ())), None)

    def along(self, namespace: Namespace, pages: Sequence[Page]) -> set[str]:
        """The segments of all kinds that have one of these pages, or the start of one."""
        names = set[str]()
        for kind, (parent, tokens) in itertools.product(get_args(Kind), pages):
            for own, holders in self._trees.get((namespace, kind), {}).get(parent, {}).items():
                if own == tokens[: len(own)] or (tokens and tokens == own[: len(tokens)]):
                    names.update(holders)
        return names

    def resumption(self, namespace: Namespace, pages: Sequence[Page]) -> Resumption:
        full: list[Hit] = []
        for page in pages:
            if hit := self.nearest(namespace, "full", page):
                full.append(hit)
            if not hit or hit.length < PAGE_SIZE:
                break
        length = matched = sum(hit.length for hit in full)
        hits: dict[Kind, list[Hit]] = {}
        state = None
        if namespace.window:
            length, hits["window"] = self._last_window(namespace, pages, matched)
        elif namespace.recurrent:
            length, state = self._last_state(namespace, pages, matched)
        return Resumption(length, matched, hits | {"full": full[: pages_for(length)]}, state)

    def _last_state(
        self, namespace: Namespace, pages: Sequence[Page], most: int
    ) -> tuple[int, str | None]:
        for index in range(most // PAGE_SIZE, -1, -1):
            parent, tokens = pages[index]
            tokens = tokens[: most - index * PAGE_SIZE]
            tails = self.following(namespace, "state", parent)
            if fitting := [tail for tail in tails if tail == tokens[: len(tail)]]:
                last = Page(parent, max(fitting, key=len))
                return index * PAGE_SIZE + len(last.tokens), self.state(namespace, last)
        return 0, None

    def _last_window(
        self, namespace: Namespace, pages: Sequence[Page], most: int
    ) -> tuple[int, list[Hit]]:
        hits: dict[int, Hit] = {}
        length = whole_from = 0  # The pages from `whole_from` to the current one are all there.
        for index, page in enumerate(pages[: pages_for(most)]):
            if hit := self.nearest(namespace, "window", page):
                hits[index], end = hit, min(most, index * PAGE_SIZE + hit.length)
                if namespace.first_page("window", end) >= whole_from:
                    length = end
            if not hit or hit.length < PAGE_SIZE:
                whole_from = index + 1
        needed = range(namespace.first_page("window", length), pages_for(length))
        return length, [hits[index] for index in needed]


def joined(hits: Sequence[Hit]) -> list[Hit]:
    """Join the hits of consecutive pages that lie in one segment."""
    runs: list[Hit] = []
    for hit in hits:
        if runs and (last := runs[-1]).name == hit.name:
            runs[-1] = last._replace(length=last.length + hit.length)
        else:
            runs.append(hit)
    return runs


def _pages_of(header: SegmentHeader) -> Iterator[tuple[int, Page]]:
    for index, page in enumerate(paged(header.tokens, header.parent)):
        if page.tokens or header.kind == "state":
            yield index * PAGE_SIZE, page
