"""Speed for each type of weights by itself, as a ratio to llama.cpp."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import partial

from llamaloom.ggml.types import TYPES_BY_NAME

from . import speed
from .models import cached
from .random_models import Sizes, write_random_llama

USUAL = (
    *("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_M", "IQ1_S", "TQ1_0"),
    *("Q3_K", "Q2_K", "TQ2_0", "Q2_0", "Q1_0", "NVFP4", "F8_E4M3"),
)
# Half of SmolLM2-1.7B.
_SIZES = Sizes(layers=12, width=2048, hidden=8192, kv_heads=32, vocabulary=49152)
_PROMPT, _STEPS = 128, 32


def report(kinds: Iterable[str], *, threads: int, rounds: int) -> None:
    print("\n| Type | llama.cpp | Prompt | llama.cpp | Generation | llama.cpp | Not expanded |")
    print("|---" * 7 + "|")
    for kind in kinds:
        write = partial(write_random_llama, sizes=_SIZES, quant=TYPES_BY_NAME[kind.upper()])
        case = speed.Case(str(cached(f"Random 12 layers:{kind}", write)), prompt=_PROMPT)
        ours = (
            ["default", "not expanded"] if kind.upper().startswith(("IQ", "TQ1")) else ["default"]
        )
        with ExitStack() as stack:
            workers = {
                name: stack.enter_context(closing(speed.start(case, name, threads)))
                for name in (*ours, *speed.PEERS)
            }
            generation = speed.alternate(workers, case, steps=_STEPS, rounds=rounds)
            workers.pop("not expanded", None)
            prompt = speed.alternate(workers, case, steps=0, rounds=rounds)
        cells = [speed.compared(prompt, "default"), *(speed.compared(generation, n) for n in ours)]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)
