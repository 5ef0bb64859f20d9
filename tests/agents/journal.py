"""Reads what the scripted sampler noted."""

import json
from dataclasses import dataclass, field


@dataclass
class Generation:
    ending: str
    """The last characters of the prompt."""
    wanted: str
    tokens: list[int] = field(default_factory=list)
    """The prompt, and the reply up to the last choice."""
    logits: dict[int, str] = field(default_factory=dict)
    """From a position to the digest of the logits after it."""
    said: str = ""


class Journal:
    def __init__(self, path):
        self.computed, found = 0, {}
        for entry in map(json.loads, path.read_text().splitlines()):
            if "computed" in entry:
                self.computed += entry["computed"]
            elif "wanted" in entry:
                found[entry["request"]] = Generation(entry["ending"], entry["wanted"])
            else:
                one = found[entry["request"]]
                one.tokens += entry["tokens"]
                one.logits[len(one.tokens) - 1], one.said = entry["logits"], entry["said"]
        self.generations = list(found.values())

    def new_tokens(self):
        """What a perfect cache would compute: each token that no earlier sequence had there."""
        sequences = [one.tokens for one in self.generations]
        return sum(
            len(tokens) - max((_shared(tokens, old) for old in sequences[:index]), default=0)
            for index, tokens in enumerate(sequences)
        )


def _shared(first, second):
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
