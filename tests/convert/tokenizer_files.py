"""Small tokenizers of each kind, trained by the libraries that define the formats."""

import io
import json

from tests.convert.helpers import TEXTS, edit_json

_TAIL = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    + _TAIL
)
QWEN2 = LLAMA3.replace("{1,3}", "")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _TAIL
)
GPT4O = TEKKEN.replace(r"]+|", r"]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|", 1).replace(
    r"]*|\p{N}|", r"]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}|"
)
DEEPSEEK = (
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
    " ?[\\p{P}\\p{S}]+[\r\n]*|" + _TAIL
)
LING = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|"
    r"\s*[\r\n]|\s+(?!\S)|\s+"
)
BYTE_LEVEL_KINDS = ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken"]
BYTE_LEVEL_KINDS += ["gpt-4o", "deepseek-v3", "deepseek-coder", "bloom", "falcon"]
BYTE_LEVEL_KINDS += ["bailingmoe"]
VOCAB_SIZE = 400


def clear_tokenizer(folder):
    for pattern in ("tokenizer*", "special_tokens_map.json", "chat_template.*"):
        for path in folder.glob(pattern):
            path.unlink()


def save_byte_level(folder, kind):
    import tokenizers
    import transformers
    from tokenizers import pre_tokenizers as pre

    def split(*patterns):
        isolate = (pre.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns)
        return pre.Sequence([*isolate, pre.ByteLevel(add_prefix_space=False, use_regex=False)])

    gpt2 = pre.ByteLevel(add_prefix_space=False)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    # Merges that cross every kind of boundary show where a pre-tokenizer cuts.
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 8,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.pre_tokenizer = {
        "gpt-2": gpt2,
        "smollm": pre.Sequence([pre.Digits(individual_digits=True), gpt2]),
        "llama-bpe": split(LLAMA3),
        "dbrx": split(LLAMA3),
        "qwen2": split(QWEN2),
        "tekken": split(TEKKEN),
        "gpt-4o": split(GPT4O),
        "bailingmoe": split(LING),
        "cohere2moe": split(r"\d{1,3}(?=(?:\d{3})*\b)", GPT4O),
        "deepseek-v3": split(r"\p{N}{1,3}", "[一-龥\u3040-ゟ\u30a0-ヿ]+", DEEPSEEK),
        "deepseek-coder": pre.Sequence(
            [
                *(
                    pre.Split(tokenizers.Regex(pattern), "isolated")
                    for pattern in ("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+")
                ),
                pre.Digits(individual_digits=True),
                pre.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        ),
        "bloom": split(" ?[^(\\s|[.,!?…。\uff0c、।\u06d4،])]+"),
        "falcon": pre.Sequence(
            [
                pre.Punctuation("contiguous"),
                gpt2,
                pre.Digits(),
                pre.Split(tokenizers.Regex("[0-9][0-9][0-9]"), "isolated"),
            ]
        ),
    }[kind]
    if kind == "qwen2":
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    if kind in ("llama-bpe", "tekken"):
        tokenizer.model.ignore_merges = True
        template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
        byte_level = tokenizers.processors.ByteLevel()
        tokenizer.post_processor = tokenizers.processors.Sequence([byte_level, template])
    tokenizer.add_tokens(["<think>"])
    clear_tokenizer(folder)
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )
    fast.save_pretrained(folder)
    return fast


def save_sentencepiece(folder, **options):
    import sentencepiece

    model = io.BytesIO()
    defaults = {
        "model_type": "bpe",
        "vocab_size": VOCAB_SIZE - 8,
        "hard_vocab_limit": False,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS[:2] * 4), model_writer=model, **defaults | options
    )
    clear_tokenizer(folder)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **names)
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def save_gemma(folder):
    """BPE on characters with Gemma's steps, and with tokens that span words."""
    import tokenizers

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    special = ["<pad>", "<eos>", "<bos>", "<unk>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=[*special, *(f"<0x{byte:02X}>" for byte in range(256))],
        show_progress=False,
    )
    tokenizer.train_from_iterator([*"\n".join(TEXTS).split("\n"), *["\n\n"] * 9], trainer)
    definition = json.loads(tokenizer.to_str())
    definition["added_tokens"] = definition["added_tokens"][: len(special)]
    clear_tokenizer(folder)
    edit_json(folder / "tokenizer.json", **definition)
    edit_json(folder / "tokenizer_config.json", bos_token="<bos>", eos_token="<eos>")
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def save_byte_fallback(folder):
    """The tokenizer.json that transformers makes of a SentencePiece model, and nothing else."""
    import transformers

    save_sentencepiece(folder)
    fast = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    fast.save_pretrained(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)
    return fast
