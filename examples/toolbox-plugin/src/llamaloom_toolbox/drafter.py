"""A drafter for answers that mostly repeat a known text, as when a file is edited."""

from pathlib import Path

from llamaloom.errors import InputError
from llamaloom.hookspecs import Drafter, DraftKind

PREDICTED = DraftKind("predicted", prior=0.8)


class PredictedOutput(Drafter):
    """Drafts what follows the last two tokens in a text file."""

    argument = "FILE"

    def __init__(self, context):
        try:
            text = Path(context.argument).read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise InputError(f"The predicted output cannot be read: {error}") from None
        self.tokens = context.tokenizer.encode(text)
        self.after = {tuple(self.tokens[at - 2 : at]): at for at in range(2, len(self.tokens))}

    def propose(self, requests, budget):
        for request in requests:
            start = self.after.get(tuple(request.tokens[-2:]), len(self.tokens))
            yield [
                (token, PREDICTED)
                for token in self.tokens[start : start + request.max_draft_tokens]
            ]
