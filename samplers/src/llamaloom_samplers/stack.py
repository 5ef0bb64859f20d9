"""The room that llguidance gets: its limits, and a stack for its compiler, which recurses."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from llguidance import LLParserLimits

from llamaloom.errors import ConstraintError

# llguidance's own limits on the parser suit grammars whose lexemes are whole words.
LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    step_max_items=10_000_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=5_000_000,
    verbose_errors=False,
)
_T = TypeVar("_T")
_FEW_RULES, _MOST_RULES = 24, 50_000
_SPARE_BYTES, _BYTES_A_RULE = 16 << 20, 16 << 10  # It takes about a quarter of that.
_sizing = threading.Lock()  # The size is the process's setting.


def with_stack_for(grammar: str, what: str, compile_it: Callable[[], _T]) -> _T:
    rules = sum(map(grammar.count, ("\n", "\\n", "(", '": {')))
    if rules <= _FEW_RULES:
        return compile_it()
    if rules > _MOST_RULES:
        raise ConstraintError(f"{what} has over {_MOST_RULES:,} rules and groups. Simplify it.")
    with ThreadPoolExecutor(1) as pool:
        with _sizing:
            before = threading.stack_size(_SPARE_BYTES + _BYTES_A_RULE * rules)
            try:
                result = pool.submit(compile_it)
            except RuntimeError as error:
                raise ConstraintError(f"{what} is too large to compile here: {error}.") from None
            finally:
                threading.stack_size(before)
        return result.result()
