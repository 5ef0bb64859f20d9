"""Turns a stream of tokens' bytes into text that is safe to show."""

import bisect
import codecs
from collections.abc import Iterable


class StopStrings:
    """A set of stop strings that requests may share. Their number hardly slows a search."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self._all = frozenset(filter(None, texts))
        self._sorted, self._lengths = sorted(self._all), sorted({len(one) for one in self._all})

    def __bool__(self) -> bool:
        return bool(self._all)

    def first(self, text: str, searched: int) -> tuple[int, str] | None:
        """The earliest in the text, with its place. None ends within the `searched` characters."""
        found = [
            (end - length, text[end - length : end])
            for length in self._lengths[: bisect.bisect(self._lengths, len(text))]
            for end in range(max(searched + 1, length), len(text) + 1)
            if text[end - length : end] in self._all
        ]
        return min(found, default=None)

    def begun(self, text: str) -> int:
        """Where the longest ending of the text starts that one of them begins with."""
        for start in range(len(text)):
            at = bisect.bisect_left(self._sorted, ending := text[start:])
            if at < len(self._sorted) and self._sorted[at].startswith(ending):
                return start
        return len(text)


class StopScanner:
    """Passes a streamed text on up to its first stop string."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops = stops
        self.stopped = ""
        """The stop string that ended it, if one has."""
        self.withheld = ""
        """The text that may start a stop string, or else all from the one that was found."""

    def push(self, more: str, *, final: bool = False) -> str:
        """The text that is now certain. With `final`, that is all the rest."""
        if not self._stops:
            return more
        text = self.withheld + more
        if self.stopped:
            certain = 0
        elif found := self._stops.first(text, len(self.withheld)):
            certain, self.stopped = found
        else:
            certain = len(text) if final else self._stops.begun(text)
        self.withheld = text[certain:]
        return text[:certain]


class IncrementalDetokenizer:
    """Decodes tokens as they come, holding back partial characters and possible stop strings."""

    def __init__(self, stops: StopStrings) -> None:
        self._scanner = StopScanner(stops)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.latest = ""
        """The characters that the last piece completed, held back or not."""

    @property
    def stopped(self) -> str:
        """The stop string that ended it, if one has."""
        return self._scanner.stopped

    @property
    def whole(self) -> bool:
        """Whether the last character is complete."""
        return not self._decoder.getstate()[0]

    def push(self, piece: bytes, *, final: bool = False) -> str:
        """The text that is now certain. With `final`, that is all the rest."""
        if self.stopped:
            return ""
        self.latest = self._decoder.decode(piece, final)
        return self._scanner.push(self.latest, final=final)
