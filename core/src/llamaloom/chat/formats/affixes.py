"""Common prefixes and suffixes of rendered texts, which never end inside a tag or a word."""

import itertools
import re

_ATOM = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|[\w@=]+|\S")


def atoms(text: str) -> list[re.Match[str]]:
    """The tags, words and other characters of a text. Whitespace does not count."""
    return list(_ATOM.finditer(text))


def split_prefix(text: str, other: str) -> tuple[str, str]:
    """The start that `text` shares with `other`, and its rest."""
    shared = _shared(atoms(text), atoms(other))
    cut = shared[-1].end() if shared else 0
    return text[:cut], text[cut:]


def split_suffix(text: str, other: str) -> tuple[str, str]:
    """The rest of `text`, and the end that it shares with `other`."""
    shared = _shared(atoms(text)[::-1], atoms(other)[::-1])
    cut = shared[-1].start() if shared else len(text)
    return text[:cut], text[cut:]


def squeezed(text: str) -> str:
    return "".join(text.split())


def same(text: str, other: str) -> bool:
    return squeezed(text) == squeezed(other)


def split_list(first: str, middle: str, last: str) -> tuple[str, str, str, str, str]:
    """The marks of a list, from the texts before, between and after two items.

    They are what opens the list, opens an item, closes an item, parts items and closes the list.
    """
    closer, rest = split_prefix(middle, last)
    lead, opener = split_suffix(middle, first)
    # What both may claim belongs to the closer if it ends a tag, and else to the opener.
    if len(closer) > len(lead) and closer.endswith(">"):
        opener = split_suffix(rest, first)[1]
    else:
        closer = split_prefix(lead, last)[0]
    separator = middle[len(closer) : len(middle) - len(opener)]
    return split_suffix(first, opener)[0], opener, closer, separator, split_prefix(last, closer)[1]


def _shared(ours: list[re.Match[str]], theirs: list[re.Match[str]]) -> list[re.Match[str]]:
    pairs = zip(ours, theirs, strict=False)
    return [one for one, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs)]
