"""A flag that is given twice."""

import pytest

from llamaloom.cli import main


@pytest.mark.parametrize(
    "line",
    [
        "pipeline job.toml --output a.csv -o b.csv",
        "run -m a.gguf -m b.gguf",
        "run -m a.gguf -p a -p b",
        "embed -m a.gguf -f a.txt -f b.txt",
        "perplexity -m a.gguf -p a -p b",
        "quantize --imatrix a a.gguf --imatrix b Q8_0",
    ],
)
def test_a_second_file_or_text_is_not_dropped(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert "is given twice" in capsys.readouterr().err


@pytest.mark.filterwarnings("default")
def test_of_two_settings_the_last_holds_with_a_warning(tiny_file, capsys):

    assert main(["inspect", str(tiny_file), "--plan", "-c", "32", "-c", "48"]) == 0
    printed = capsys.readouterr()
    assert "-c is given twice" in printed.err and "48" in printed.out
