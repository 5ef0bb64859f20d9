import io
import json

import pytest

from llamaloom.cli import main
from tests.cli import llamaloom

# From llama.cpp's vectors for this vocabulary, after the BOS token.
HELLO = [1, 15043, 3186]


@pytest.fixture
def vocabulary(corpus):
    return corpus / "vocabs" / "ggml-vocab-llama-spm.gguf"


@pytest.fixture
def tokenize(vocabulary, capsysbinary, monkeypatch):
    def tokenize(*flags, stdin=b"", status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        assert main(["tokenize", "-m", str(vocabulary), *map(str, flags)]) == status
        said = capsysbinary.readouterr()
        return said.err.decode() if status else said.out

    return tokenize


def test_tokens_are_listed_as_llama_tokenize_lists_them(vocabulary):
    done = llamaloom("tokenize", "-m", vocabulary, "-p", "Hello world", "--show-count")
    assert done.stdout == (
        "     1 -> '<s>'\n 15043 -> ' Hello'\n  3186 -> ' world'\nTotal number of tokens: 3\n"
    )
    assert not done.stderr


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["-p", "Hello world", "--no-bos"], HELLO[1:]),
        (["-p", "Hello world", "--override-kv", "tokenizer.ggml.add_bos_token=bool:0"], HELLO[1:]),
        (["-p", r"Hello\x20world\n"], [*HELLO, 13]),
        (["-p", r"Hello world\n", "--no-escape"], [*HELLO, 29905, 29876]),
        (["-p", "</s>"], [1, 2]),
        (["-p", "</s>", "--no-parse-special"], [1, 1533, 29879, 29958]),
        (["-p", ""], [1]),
    ],
)
def test_flags(tokenize, flags, expected):
    assert json.loads(tokenize("--ids", *flags)) == expected


def test_files_and_pipes_survive_a_round_trip_byte_for_byte(tokenize, tmp_path):
    (tmp_path / "text").write_bytes(data := b"\xef\xbb\xbfa\r\n\0\xff\\n \n")
    flags = "--ids", "--no-bos", "--no-escape"
    ids = tokenize("-f", tmp_path / "text", *flags)
    assert ids == tokenize("--stdin", *flags, stdin=data) == tokenize(*flags, stdin=data)
    assert tokenize("--decode", stdin=ids) == data


def test_json_gives_part_of_a_character_as_bytes(tokenize):
    assert json.loads(tokenize("--decode", "--json", "-p", "15043 243")) == {
        "count": 2,
        "tokens": [{"id": 15043, "piece": " Hello"}, {"id": 243, "piece": [240]}],
        "text": "Hello\ufffd",
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--decode", "-p", "1 two"], "'two' is not a token id"),
        (["--decode", "-p", "32000"], "from 0 to 31999"),
        (["--decode", "-p", "1", "--no-bos"], "--no-bos has no effect with --decode"),
        (["-f", "absent.txt"], "absent.txt cannot be read"),
    ],
)
def test_bad_input_is_explained(tokenize, flags, cause):
    assert cause in tokenize(*flags, status=1)
