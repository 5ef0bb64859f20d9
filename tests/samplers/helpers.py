"""Walks through a constraint, as a model's tokens would."""

import numpy as np

from llamaloom.hookspecs import Candidates, SamplerContext
from llamaloom_samplers.constraint import Constraint


class Walk:
    def __init__(self, tokenizer, *, frame=None, **options):
        self.tokenizer, self.history = tokenizer, []
        self.guide = Constraint(**options).start(
            SamplerContext(tokenizer, self.history, None, frame)
        )
        self.size = len(tokenizer.vocabulary.tokens)

    def allowed(self, logits=None):
        logits = np.zeros(self.size, np.float32) if logits is None else logits
        return self.guide(Candidates(np.arange(self.size), logits))

    def accepts(self, text):
        """Whether some tokens that spell the text may come, and then an end."""
        self.history.clear()
        self.guide.forced()
        rest = text.encode()
        while rest:
            pieces = {self.tokenizer.piece(t, special=True): t for t in self.allowed().ids.tolist()}
            piece = max((p for p in pieces if p and rest.startswith(p)), key=len, default=None)
            if piece is None:
                return False
            self.history.append(pieces[piece])
            rest = rest[len(piece) :]
        return not self.tokenizer.end_tokens.isdisjoint(self.allowed().ids.tolist())

    def wander(self, random, bias, *, most=600):
        """A random text, or None if it has not ended after `most` tokens."""
        self.history.clear()
        self.guide.forced()
        while len(self.history) < most:
            found = self.allowed((random.gumbel(size=self.size) + bias).astype(np.float32))
            if (token := int(found.ids[found.logits.argmax()])) in self.tokenizer.end_tokens:
                return b"".join(
                    self.tokenizer.piece(t, special=True) for t in self.history
                ).decode()
            self.history.append(token)
        return None


def favouring(tokenizer, *pieces, by=4.0):
    """A bias towards these pieces and the end, so that random texts finish."""
    tokens = range(len(tokenizer.vocabulary.tokens))
    liked = [tokenizer.piece(t, special=True).decode(errors="replace") in pieces for t in tokens]
    return by * np.array([liked[t] or t in tokenizer.end_tokens for t in tokens])
