"""Names a byte-level pre-tokenizer by what it does, so that every fine-tune is recognised."""

from collections.abc import Mapping, Sequence
from typing import Any

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGITS}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}"
_WORD = r"\p{L}\p{M}"
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[{_WORD}]+|{_DIGIT}| ?[^\s{_WORD}\p{{N}}]+[\r\n]*|{_SPACES}"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{_DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
_GPT4O = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|{_DIGITS}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
_AYA = r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O
_LING = rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}+|{_DIGIT}|{_SIGNS}+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
_DEEPSEEK_V3 = (
    _DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
_BLOOM = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"
_PUNCTUATION, _NUMBER = r"\p{P}+", r"\p{N}+"

_NON_LATIN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _NON_LATIN, _DIGIT)
_CASED = "\\s?[A-Za-z\u00b5\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u01ba"
"""The start of a list of all the letters that have a case, which stands for the whole."""
_MARKS = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
_DEEPSEEK_LLM = (r"[\r\n]", _CASED, _MARKS, r"\s+$", _NON_LATIN, _DIGIT)

# In GGUF the name also settles whether a word that is a token skips the merges.
_NAMES = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_LLAMA3,), True): "llama-bpe",
    ((_LLAMA3,), False): "dbrx",
    ((_QWEN2,), False): "qwen2",
    ((_QWEN35,), False): "qwen35",
    ((_TEKKEN,), True): "tekken",
    ((_TEKKEN.replace(_DIGIT + "|", _THOUSANDS + "|"),), True): "tekken-num3",
    ((_GPT4O,), False): "gpt-4o",
    ((_GPT4O,), True): "gpt-4o",  # As llama.cpp has it: the merges reach each of its words.
    (_AYA, False): "cohere2moe",
    ((_LING,), False): "bailingmoe",
    (_DEEPSEEK_V3, False): "deepseek-v3",
    (_DEEPSEEK_LLM, False): "deepseek-llm",
    (_DEEPSEEK_CODER, False): "deepseek-coder",
    ((_BLOOM,), False): "bloom",
    ((_PUNCTUATION, _GPT2, _NUMBER, "[0-9][0-9][0-9]"), False): "falcon",
}


def recognise(steps: Sequence[Mapping[str, Any]], *, ignore_merges: bool) -> str | None:
    """The value of `tokenizer.ggml.pre` that splits text as these steps do, if there is one."""
    patterns = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [_GPT2] if step.get("use_regex", True) else []
            case {"type": "Digits", "individual_digits": each}:
                patterns.append(_DIGIT if each else _NUMBER)
            case {"type": "Punctuation", "behavior": "Contiguous"}:
                patterns.append(_PUNCTUATION)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
                patterns.append(pattern)
            # Keeping only the matches is the same when they cover every character.
            case {
                "type": "Split",
                "pattern": {"Regex": pattern},
                "behavior": "Removed",
                "invert": True,
            } if pattern != _DIGIT:
                patterns.append(pattern)
            case _:
                return None
    # Some files spell the line breaks in a pattern as themselves.
    spelled = tuple(pattern.replace("\r", r"\r").replace("\n", r"\n") for pattern in patterns)
    known = tuple(_CASED if pattern.startswith(_CASED) else pattern for pattern in spelled)
    return _NAMES.get((known, ignore_merges))
