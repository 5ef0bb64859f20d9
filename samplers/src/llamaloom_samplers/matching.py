"""Follows an answer through a grammar, on llguidance."""

import functools
import json
import re
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from llamaloom.errors import ConstraintError
from llamaloom.hookspecs import Candidates, Guide, SamplerContext, Tokenizer

from .lengths import check_lark
from .stack import LIMITS, with_stack_for
from .truncation import likeliest

_T = TypeVar("_T")
_MOST_TRIED = 200
_MOST_FORCED = 256
_MOST_DIGITS = 20  # In a row, in a JSON number. llguidance sets no limit.
_AFTER_NUMBER = (b"", b",", b"]", b"}", b"\n", b"<")  # The first is a control token.
_FRAME = "The grammar for these tools"
_NAMES = {"json_schema": "JSON Schema", "regex": "regular expression", "choices": "list of choices"}
_tries: "weakref.WeakKeyDictionary[Tokenizer, LLTokenizer]" = weakref.WeakKeyDictionary()
_making = threading.Lock()
_check_lengths = functools.lru_cache(maxsize=16)(check_lark)


def checked(lark: str, kind: str, context: SamplerContext) -> str:
    what = f"The {_NAMES.get(kind, kind)}"
    _check_lengths(lark, what)
    _compile(lark, context.tokenizer, what)
    return lark


class Matcher(Guide):
    """`frame` is the grammar of a whole reply, and `answer` that of its answer. One may be None."""

    _length: int
    _taken: list[int]
    _forced: list[int] | None
    _digits: int

    def __init__(self, context: SamplerContext, *, answer: str | None, frame: str | None) -> None:
        self._grammar = frame or answer or ""
        if frame and answer:
            parts = [{"lark_grammar": frame}, {"name": "answer", "lark_grammar": answer}]
            self._grammar = json.dumps({"grammars": parts})
        _check_lengths(frame or "", _FRAME)
        self.holds_answer, self._json = bool(answer), "%json" in self._grammar
        self._tokenizer, self._history = context.tokenizer, context.history
        self._ends = sorted(context.tokenizer.end_tokens)
        self._restart()
        begun = context.frame.begun if answer and context.frame else ""
        if begun and not self._take(context.tokenizer.encode_exactly(begun)):
            raise ConstraintError(
                f"The last message, {begun!r:.60}, is not a start that the constraint allows."
            )

    def __call__(self, candidates: Candidates) -> Candidates:
        if forced := self.forced():
            return Candidates(np.array(forced[:1], np.intp), np.zeros(1, np.float32), True)
        return self._ask(self._allowed, candidates)

    def forced(self) -> list[int]:
        if self._length != len(self._history):
            new, self._length = list(self._history[self._length :]), len(self._history)
            if not (new and self._take(new)):
                self._restart()  # A caller who feeds the tokens has gone on to another text.
        if self._forced is None:
            self._forced = self._ask(self._next_tokens)
        return self._forced[:_MOST_FORCED]

    def _next_tokens(self) -> list[int]:
        return self._ends[:1] if self._matcher.is_stopped() else self._matcher.compute_ff_tokens()

    def _allowed(self, candidates: Candidates) -> Candidates:
        if self._digits >= _MOST_DIGITS and (found := self._ending_number(candidates)):
            return found
        if self.needed and self.needed <= _MOST_TRIED and (found := self._try(candidates)):
            return found
        return self._masked(candidates)

    def _masked(self, candidates: Candidates) -> Candidates:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        if candidates.ranked or len(candidates.ids) < len(allowed):
            allowed = allowed[candidates.ids]
        allowed &= candidates.logits > -np.inf
        if not allowed.any() and self._matcher.is_accepting() and self._ends:
            return Candidates(np.array(self._ends[:1], np.intp), np.zeros(1, np.float32), True)
        return candidates.take(allowed.nonzero()[0], ranked=candidates.ranked)

    def _try(self, candidates: Candidates) -> Candidates | None:
        """Masks are slow where much is allowed, and there the likeliest tokens mostly are."""
        assert self.needed
        best, allows = likeliest(candidates, self.needed + self.needed // 2 + 8), []
        for index, token in enumerate(best.ids.tolist()):
            if self._matcher.validate_tokens([token]) and best.logits.item(index) > -np.inf:
                allows.append(index)
                if len(allows) == self.needed:
                    return best.take(np.array(allows, np.intp), ranked=True)
            elif index > 2 * len(allows) + 8:
                break
        return None

    def _ending_number(self, candidates: Candidates) -> Candidates | None:
        """Those that are no further digit. None within a text, and where more digits must come."""
        if self._matcher.validate_tokens(self._tokenizer.encode_exactly('"')):
            return None
        allowed = self._masked(candidates)
        starts = [self._tokenizer.piece(token)[:1] for token in allowed.ids.tolist()]
        if not any(start in _AFTER_NUMBER for start in starts):
            return None
        others = np.array([n for n, start in enumerate(starts) if not start.isdigit()], np.intp)
        return allowed.take(others, ranked=allowed.ranked)

    def _take(self, tokens: list[int]) -> bool:
        if not self._ask(self._consume, tokens):
            return False
        self._taken += tokens
        # Working the rest of a long forced text out again for each token would be quadratic.
        ahead = self._forced or []
        self._forced = (ahead[len(tokens) :] or None) if ahead[: len(tokens)] == tokens else None
        for piece in map(self._tokenizer.piece, tokens if self._json else ()):
            digits = len(piece) - len(piece.rstrip(b"0123456789"))
            self._digits = digits + self._digits * (digits == len(piece))
        return True

    def _consume(self, tokens: list[int]) -> bool:
        if self._matcher.try_consume_tokens(tokens) == len(tokens):
            return True
        self._matcher.compute_bitmask()  # Only a mask tells a spent lexer from a wrong token.
        return False

    def _restart(self) -> None:
        self._matcher = _compile(self._grammar, self._tokenizer, _FRAME).deep_copy()
        self._length, self._taken = len(self._history), []
        self._forced, self._digits = None, 0

    def _ask(self, question: Callable[..., _T], *arguments: object) -> _T:
        """llguidance raises nothing. A matcher that has failed allows an end, for good."""
        answer = question(*arguments)
        if self._matcher.is_error() and self._drop_spent_lexer():
            self._matcher = _compile(self._grammar, self._tokenizer, _FRAME).deep_copy()
            if self._consume(self._taken):
                answer = question(*arguments)
        if self._matcher.is_error():
            self._drop_spent_lexer()
            cause = self._matcher.get_error().partition("\n")[0]
            if cause == "NoExtensionBias":
                cause = "no token of this model can come next"
            raise ConstraintError(f"The constraint cannot be enforced here: {cause}. Simplify it.")
        return answer

    def _drop_spent_lexer(self) -> bool:
        """The limits on a lexer count the work of all answers that have shared it."""
        if spent := self._matcher.get_error().startswith(("lexer error", "panic")):
            _cached.cache_clear()
        return spent


def _compile(grammar: str, tokenizer: Tokenizer, what: str) -> LLMatcher:
    """Its copies share what it learns of its lexer, so the same grammar gets quicker."""
    try:
        grammar.encode()
    except UnicodeEncodeError as error:
        raise ConstraintError(f"{what} is not Unicode text: {error}.") from None
    matcher = _cached(grammar, _trie(tokenizer))
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ConstraintError(f"{what} cannot be compiled: {problem.strip():.600}")
    return matcher


@functools.lru_cache(maxsize=16)
def _cached(grammar: str, trie: LLTokenizer) -> LLMatcher:
    return with_stack_for(
        grammar, "The grammar", lambda: LLMatcher(trie, grammar, log_level=0, limits=LIMITS)
    )


def _trie(tokenizer: Tokenizer) -> LLTokenizer:
    with _making:
        if tokenizer not in _tries:
            if not tokenizer.end_tokens:
                raise ConstraintError("A constraint needs a model with a token that ends a text.")
            wrapper = TokenizerWrapper(_Spelling(weakref.proxy(tokenizer)))
            _tries[tokenizer] = LLTokenizer(wrapper, eos_token=sorted(tokenizer.end_tokens))
        return _tries[tokenizer]


class _Spelling:
    """A tokenizer as llguidance wants it. No text stands for its special tokens."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_tokens)

    @functools.cached_property
    def tokens(self) -> list[bytes]:
        special, size = set(self.special_token_ids), len(self._tokenizer.vocabulary.tokens)
        return [self._name(t) if t in special else self._tokenizer.piece(t) for t in range(size)]

    @property
    def special_token_ids(self) -> list[int]:
        return sorted(self._tokenizer.control_tokens | self._tokenizer.end_tokens)

    def _name(self, token: int) -> bytes:
        """What a grammar in Lark may call it."""
        spelling = self._tokenizer.piece(token, special=True)
        return spelling if re.fullmatch(rb"<[^<>\s]+>", spelling) else b"<[%d]>" % token

    def __call__(self, data: bytes) -> list[int]:
        return self._tokenizer.encode_exactly(data.decode(errors="surrogateescape"))
