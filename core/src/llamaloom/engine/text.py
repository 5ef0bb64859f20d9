"""Turns a stream of tokens' bytes into text that is safe to show."""

import codecs
from collections.abc import Iterable


class TextStream:
    """Holds back a character until its last byte, and text while it might become a stop string."""

    def __init__(self, stop: Iterable[str] = ()) -> None:
        self.stopped = ""
        """The stop string that ended it, if one has."""
        self._stop = [text for text in stop if text]
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""
        self.latest = ""
        """The characters that the last piece completed, held back or not."""

    @property
    def whole(self) -> bool:
        """Whether the last character is complete."""
        return not self._decoder.getstate()[0]

    def push(self, piece: bytes, *, final: bool = False) -> str:
        """The text that is now certain. With `final`, that is all the rest."""
        if self.stopped:
            return ""
        self.latest = self._decoder.decode(piece, final)
        text = self._held + self.latest
        if found := [(index, stop) for stop in self._stop if (index := text.find(stop)) >= 0]:
            end, self.stopped = min(found)
            return text[:end]
        certain = len(text) if final or not self._stop else self._possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _possible_stop(self, text: str) -> int:
        """Where the longest ending starts that a stop string begins with."""
        for start in range(len(text)):
            ending = text[start:]
            if any(stop.startswith(ending) for stop in self._stop):
                return start
        return len(text)
