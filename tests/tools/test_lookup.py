from collections import Counter, defaultdict

import pytest

from llamaloom import tools
from llamaloom.cli import main
from llamaloom.errors import InputError
from llamaloom.modelfile.ngrams import read_ngrams
from tests.checkpoints import VOCAB_SIZE
from tests.tools import TEXT


def test_a_vocabulary_is_enough_to_count_what_follows_two_tokens(tiny_folder, text_file, out):
    from tokenizers import Tokenizer

    tokens = Tokenizer.from_file(str(tiny_folder / "tokenizer.json")).encode(TEXT.strip("\n")).ids
    followers = defaultdict(Counter)
    for first, second, third in zip(tokens, tokens[1:], tokens[2:], strict=False):
        followers[first, second][third] += 1
    expected = {
        pair: (*min(counts.items(), key=lambda item: (-item[1], item[0])), counts.total())
        for pair, counts in followers.items()
    }
    [vocabulary] = tools.convert(tiny_folder, out.parent, vocab_only=True).files
    assert main(f"lookup-create -m {vocabulary} -f {text_file} -lcs {out}".split()) == 0
    assert dict(read_ngrams(out, vocab_size=VOCAB_SIZE)) == expected


def test_a_corpus_is_neither_too_short_nor_written_over(tiny_file, text_file, out):
    with pytest.raises(InputError, match="2 tokens"):
        tools.lookup_create(tiny_file, output=out, text="zz")
    with pytest.raises(InputError, match="is an input"):
        tools.lookup_create(tiny_file, text_file, text_file)
    assert not out.exists()
