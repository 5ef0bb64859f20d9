"""Finds the tokens that are matched by their spelling before any other rule applies."""

from collections.abc import Iterable, Iterator, Sequence, Set

_MARK = b"\1"


class SpecialTokens:
    def __init__(
        self, spellings: Sequence[str], *, control: Set[int], user_defined: Iterable[int]
    ) -> None:
        def precedence(token: int) -> tuple[int, int]:
            return -len(spellings[token].encode(errors="surrogateescape")), token

        # As in llama.cpp, where two overlap the longer one wins, not the one further left.
        ordered = sorted({*control, *user_defined}, key=precedence)
        self._all = [(spellings[token], token) for token in ordered if spellings[token]]
        self._user_defined = [entry for entry in self._all if entry[1] not in control]
        self._control = control

    def partition(
        self, text: str, *, special: bool, literal: Sequence[tuple[int, int]]
    ) -> Iterator[str | int]:
        """The special tokens of a text, and the stretches between them, none of which is empty."""
        position = 0
        for start, end, token in sorted(self._find(text, special, literal)):
            if start > position:
                yield text[position:start]
            yield token
            position = end
        if position < len(text):
            yield text[position:]

    def _find(
        self, text: str, special: bool, literal: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[int, int, int]]:
        taken, protected = bytearray(len(text)), bytearray(len(text))
        for start, end in literal:
            protected[start:end] = _MARK * len(protected[start:end])
        for spelling, token in self._all if special else self._user_defined:
            start = text.find(spelling)
            while start >= 0:
                end = start + len(spelling)
                if _MARK in taken[start:end] or (
                    token in self._control and _MARK in protected[start:end]
                ):
                    start = text.find(spelling, start + 1)
                else:
                    taken[start:end] = _MARK * len(spelling)
                    yield start, end, token
                    start = text.find(spelling, end)
