"""An object's members in any order, as llguidance's parametric rules.

The parameter says which keys have come, so each comes once and none is missing. Plain rules would
take one for each subset of the keys.
"""

from collections.abc import Sequence

from ..lark import LarkBuilder
from ..schemas import ToolSchema

# A rule's 64-bit parameter has a bit for each of an object's first keys, then two counters.
_TRACKED, _IN_ORDER, _FREE = 48, "[48:58]", "[58:64]"


def any_order(
    lark: LarkBuilder,
    schema: ToolSchema,
    listed: tuple[str, ...],
    required: int,
    free: str | None,
    allowance: int | None,
    separator: str,
    end: str,
) -> str:
    """A rule for the members and their `end`. The first of `listed` are the `required` ones.

    `free` is the rule of any other member. An `allowance` limits how often it comes.
    """
    late = max(required - _TRACKED, 0) if schema.strict else 0
    if late >= 1 << 10:
        schema.loosen("so many required keys")
        late = 0
    pick, new = lark.reserve((listed, required, late, free, allowance, separator, end))
    if new:
        then, picks = f"{pick}_then", []
        for index, rule in enumerate(listed):
            if index < _TRACKED:
                picks.append(f"{rule} {then}::set_bit({index}) %if bit_clear({index})")
            elif (turn := index - _TRACKED) < late:
                picks.append(f"{rule} {then}::incr({_IN_ORDER}) %if eq({_IN_ORDER}, {turn})")
            else:
                picks.append(f"{rule} {then}::_")
        left = [f"bit_count_lt([0:{_TRACKED}], {min(len(listed), _TRACKED)})"]
        left += [f"lt({_IN_ORDER}, {late})"] if late else []
        if free and allowance:
            left.append(f"lt({_FREE}, {allowance})")
            picks.append(f"{free} {then}::incr({_FREE}) %if {left[-1]}")
        elif free:
            picks.append(f"{free} {then}::_")
        endless = (free and not allowance) or len(listed) > _TRACKED + late
        done = [f"is_ones([0:{min(required, _TRACKED)}])"] if required else []
        done += [f"eq({_IN_ORDER}, {late})"] if late else []
        lark.define(f"{pick}::_", " | ".join(picks))
        more = f"{separator} {pick}::_{_if('or', [] if endless else left)}"
        lark.define(f"{then}::_", f"{end}{_if('and', done)} | {more}")
    return f"{pick}::0x0"


def _if(operator: str, conditions: Sequence[str]) -> str:
    if not conditions:
        return ""
    whole = conditions[0]
    for condition in conditions[1:]:
        whole = f"{operator}({whole}, {condition})"
    return f" %if {whole}"
