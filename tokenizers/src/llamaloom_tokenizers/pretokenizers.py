"""How byte-level BPE cuts a text into words, for each value of `tokenizer.ggml.pre`."""

from dataclasses import dataclass

import regex

from llamaloom.errors import UnsupportedError, did_you_mean
from llamaloom.hookspecs import Vocabulary


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]
    """Each cuts the words of the one before into its matches and what lies between them."""
    ignore_merges: bool = False
    """Whether a word that is a token is taken whole, even if no merges lead to it."""
    adds_bos: bool = False
    has_bos: bool = True

    def split(self, text: str) -> list[str]:
        words = [text]
        for pattern in self.patterns:
            # The one group makes `split` keep the matches, so a pattern must have none of its own.
            cut = regex.compile(f"({pattern})", regex.VERSION1).split
            words = [part for word in words for part in cut(word) if part]
        return words


_CONTRACTION = r"'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = rf"'(?:[stmd]|re|ve|ll)| ?\p{{L}}+| ?\p{{N}}+|{_SYMBOLS}|\s+(?!\S)"
_BLOOM = r" ?[^()|\s.,!?…。，、।۔،]+"


def _gpt4(number: str, *, letter: str = r"\p{L}", symbols: str = _SYMBOLS + r"[\r\n]*") -> str:
    return f"{_CONTRACTION}|{_LEAD}{letter}+|{number}|{symbols}|{_SPACES}"


def _camel_case(number: str, *, suffix: str = "") -> str:
    # As in llama.cpp, only ASCII letters have a case. Any other letter counts as both.
    upper, lower = r"[[\p{L}\p{M}]--[a-z]]", r"[[\p{L}\p{M}]--[A-Z]]"
    word = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{word}|{number}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


_QWEN35 = _gpt4(_DIGIT, letter=r"[\p{L}\p{M}]", symbols=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*")
_DEEPSEEK_CODER = (
    r"[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    r"[[\u0800-\u9fa5\uac00-\ud7ff]--\s]+",
    _DIGIT,
)
_DEEPSEEK_V3 = (
    _DIGITS,
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)

_FAMILIES = {
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": (
        PreTokenizer((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": (
        PreTokenizer((_DIGIT, _GPT2))
    ),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": (
        PreTokenizer((_gpt4(_DIGITS),), ignore_merges=True, adds_bos=True)
    ),
    "dbrx smaug-bpe": PreTokenizer((_gpt4(_DIGITS),)),
    "chatglm-bpe": PreTokenizer((_gpt4(_DIGITS),), has_bos=False),
    "glm4 glm5": PreTokenizer((_gpt4(_DIGITS),), ignore_merges=True, has_bos=False),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": (
        PreTokenizer((_gpt4(_DIGIT),))
    ),
    "qwen35": PreTokenizer((_QWEN35,)),
    "seed-coder": PreTokenizer((_gpt4(_DIGIT, symbols=_SYMBOLS),)),
    "tekken pixtral": PreTokenizer((_camel_case(_DIGIT),), ignore_merges=True, adds_bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": (
        PreTokenizer((_camel_case(_DIGITS, suffix=f"(?:{_CONTRACTION})?"),))
    ),
    "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, _DIGIT)),
}
PRETOKENIZERS = {name: rules for names, rules in _FAMILIES.items() for name in names.split()}


def find_pretokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    name = vocabulary.setting("pre", "") or "default"
    if name not in PRETOKENIZERS:
        raise UnsupportedError(
            f"{vocabulary.source}: the pre-tokenizer {name[:80]!r} is not supported."
            f"{did_you_mean(name, PRETOKENIZERS)} Upgrade llamaloom-tokenizers or, if the model "
            "splits text as a supported one does, override tokenizer.ggml.pre with that name."
        )
    return PRETOKENIZERS[name]
