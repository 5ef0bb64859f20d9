"""Control vectors, against transformers' hidden states."""

import numpy as np
import pytest

from llamaloom import tools
from llamaloom.cli import main
from llamaloom.errors import InputError, UnsupportedError
from tests.adapters import read_tensors
from tests.checkpoints import relative_error, save_checkpoint
from tests.models import converted

ENDS = ["Who are you?", "What is the capital of France?", "Tell me of the fox.", "Hello there"] * 2
POSITIVE = [f"<|im_start|>Be glad, {n} times\n{end}" for n, end in enumerate(ENDS)]
NEGATIVE = [f"<|im_start|>Be so sorry\n{end}" for end in ENDS]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """The file, and for each of its blocks but the last, the differences by transformers."""
    import torch
    import transformers

    model = save_checkpoint(folder := tmp_path_factory.mktemp("deep"), num_hidden_layers=3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = []
    for pair in zip(POSITIVE, NEGATIVE, strict=True):
        both = [tokenizer.encode(text) for text in pair]
        padded = [one + tokenizer.encode(" ") * (max(map(len, both)) - len(one)) for one in both]
        with torch.no_grad():
            states = model(torch.tensor(padded), output_hidden_states=True).hidden_states
        rows.append([(state[0] - state[1]).numpy() for state in states[1:-1]])
    return converted(folder, folder / "deep.gguf"), np.concatenate(rows, 1)


@pytest.mark.parametrize("method", ["pca", "mean"])
def test_a_direction_points_from_negative_to_positive(deep, out, method):
    path, differences = deep
    assert differences.shape[1] > 2 * differences.shape[2]  # So many are kept in a shorter form.
    expected = differences.mean(1)
    if method == "pca":
        axes = np.linalg.svd(differences)[2][:, 0]
        expected = axes * np.sign((axes * expected).sum(1, keepdims=True))
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    for sign in 1, -1:
        tools.control_vector(path, *[POSITIVE, NEGATIVE][::sign], out, method=method, n_threads=1)
        ours = read_tensors(out)
        assert list(ours) == ["direction.1", "direction.2"]
        assert relative_error(np.array(list(ours.values())), sign * expected) < 0.01


def test_files_have_a_prompt_on_each_line(deep, tmp_path, out):
    files = tmp_path / "positive.txt", tmp_path / "negative.txt"
    for file, prompts, encoding in zip(
        files, (POSITIVE, NEGATIVE), ("utf-8", "utf-16"), strict=True
    ):
        lines = [prompt.replace("\n", r"\n") for prompt in prompts]
        file.write_bytes("\r\n \r\n".join(lines).encode(encoding))
    line = f"control-vector -m {deep[0]} --positive-file {files[0]} --negative-file {files[1]} -o"
    assert main([*line.split(), str(out), "-t", "1"]) == 0
    [expected] = tools.control_vector(deep[0], POSITIVE, NEGATIVE, tmp_path, n_threads=1).files
    assert out.read_bytes() == expected.read_bytes()
    assert main([*line.split(), str(files[0])]) == 1
    assert files[0].read_text().startswith("<|im_start|>")


@pytest.mark.parametrize(
    ("positive", "negative", "cause"),
    [
        (["a", "b"], ["c"], "2 positive prompts and 1 negative"),
        ([], [], "at least one pair"),
        (["a"], ["a"], "the same"),
        (["a", "b"], ["c", "z" * 2000], "Negative prompt 2 has 2000 tokens"),
    ],
)
def test_prompts_that_give_no_direction_are_refused(deep, out, positive, negative, cause):
    with pytest.raises(InputError, match=cause):
        tools.control_vector(deep[0], positive, negative, out)
    assert not out.exists()


def test_one_block_is_too_few(model, out):
    with pytest.raises(UnsupportedError, match="two blocks"):
        tools.control_vector(model, ["a"], ["b"], out)
