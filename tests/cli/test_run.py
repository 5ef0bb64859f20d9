import os
import re
import signal
import subprocess
import sys

import pytest

from llamaloom import Llama
from tests.cli import COMMAND, llamaloom
from tests.conftest import SMOLLM
from tests.models import rewritten

QUESTION = "What is the capital of France?"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and a terminal")


def prompt_tokens(stderr):
    return [int(count) for count in re.findall(r"prompt: (\d+) tokens", stderr)]


def test_the_readmes_command_answers_and_then_needs_no_network():
    first = llamaloom("run", "-hf", SMOLLM, "-p", QUESTION, "--temp", 0)
    assert first.returncode == 0
    assert first.stdout.startswith("The capital of France is Paris.")
    assert re.search(r"generation: \d+ tokens in .* tokens/s", first.stderr)
    again = llamaloom(
        "run", "-hf", SMOLLM, "--offline", "--greedy", stdin=QUESTION.encode() + b"\n"
    )
    assert again.stdout == first.stdout


def test_without_a_template_the_flags_mean_what_the_python_arguments_do(tiny_file):
    flags = ["-n", 12, "-s", 4, "--temp", 1.3, "--top-k", 9, "--repeat-penalty", 1.5, "-fa", "on"]
    done = llamaloom("run", "-m", tiny_file, "-no-cnv", "-p", "The fox", *flags)
    options = {"max_tokens": 12, "seed": 4, "temperature": 1.3, "top_k": 9, "repeat_penalty": 1.5}
    with Llama(tiny_file, flash_attn=True, verbose=False) as model:
        assert done.stdout == model("The fox", **options)["choices"][0]["text"] + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_is_the_same_from_a_flag_a_file_or_a_pipe(tiny_file, tmp_path, encoding):
    common = ["run", "-m", tiny_file, "--temp", 0, "-n", 8]
    expected = llamaloom(*common, "-p", "Café\n\nthe lazy\ndog").stdout
    (tmp_path / "prompt.txt").write_bytes("Café\r\n\r\nthe lazy\r\ndog\r\n".encode(encoding))
    assert llamaloom(*common, "-f", tmp_path / "prompt.txt").stdout == expected
    assert (
        llamaloom(*common, "-p", "Café", stdin="the lazy\ndog\n".encode(encoding)).stdout
        == expected
    )


@posix_only
@pytest.mark.parametrize("blocking", [True, False])
def test_a_slow_pipe_is_read_to_its_end(tiny_file, blocking):
    flags = ["run", "-m", str(tiny_file), "--log-disable", "-n", "1", "--display-prompt"]
    reading, writing = os.pipe()
    os.set_blocking(reading, blocking)
    os.write(writing, b"the lazy" * (not blocking))
    pipes = {"stdin": reading, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, *flags, "-p", "fox"], **pipes) as process:
        os.close(reading)
        note = process.stderr.readline()
        with open(writing, "wb") as pipe:
            pipe.write(b"the lazy" * blocking + b" dog")
        assert b"waiting for the end of standard input" in note
        assert process.communicate()[0].startswith(b"fox\n\nthe lazy dog")


@posix_only
def test_escape_codes_are_text_on_a_terminal_and_exact_in_a_pipe(tiny_file, tmp_path):
    import pty

    code, shown = "\x1b]0;A\x07\x9b2J", r"\x1b]0;A\x07\x9b2J"
    (tmp_path / "job.toml").write_text('[[steps]]\nuses = "filter"\nwhere = "a"\n')
    (tmp_path / "in.csv").write_bytes(f'a,b\n1,"{code}"\n'.encode())
    job = ["pipeline", tmp_path / "job.toml", "-i", tmp_path / "in.csv", "--output-format", "csv"]
    run = ["run", "-m", tiny_file, "-p", "a"]
    failing = "{{ raise_exception(" + ascii(code) + ") }}{{ messages }}"
    for arguments in job, [*run, "--choice", code], [*run, "--chat-template", failing]:
        ours, theirs = pty.openpty()
        command = [*COMMAND, *map(str, arguments)]
        subprocess.run(command, stdin=subprocess.DEVNULL, stdout=theirs, stderr=theirs, check=False)
        text = os.read(ours, 1 << 16).decode()
        os.close(ours)
        os.close(theirs)
        assert shown in text and not re.search("[\x1b\x07\x9b]", text)
    assert llamaloom(*run, "--choice", code).stdout == code + "\n"


def test_a_chat_remembers_and_does_not_reread_its_history(smollm_f16):
    lines = b"My name is Ada and my cat is called Biscuit.\nWhat is my cat called?\n/clear\nHi\n"
    done = llamaloom("run", "-m", smollm_f16, "-i", "--temp", 0, "-n", 30, stdin=lines)
    assert done.returncode == 0
    assert done.stdout.count("Biscuit") >= 2
    first, second, _ = prompt_tokens(done.stderr)
    assert second < 20 < first


@posix_only
def test_ctrl_c_stops_the_answer_and_not_the_plain_chat(smollm_f16):
    import pexpect

    arguments = [*COMMAND[1:], "run", "-m", str(smollm_f16), "--temp", "0", "--simple-io"]
    chat = pexpect.spawn(sys.executable, arguments, encoding="utf-8", timeout=120, echo=False)
    chat.expect("> ")
    chat.sendline("Write a very long story about a dragon.")
    chat.expect(r"\w+ \w+ \w+")
    chat.sendintr()
    chat.expect(r"generation: (\d+) tokens")
    assert int(chat.match[1]) < 100
    chat.expect("> ")
    chat.sendline(QUESTION)
    chat.expect("Paris")
    chat.expect("> ")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    assert chat.wait() == 0


@posix_only
def test_ctrl_c_during_a_long_prompt_ends_cleanly(smollm_f16):
    command = [*COMMAND, "run", "-m", smollm_f16, "-p", "word " * 7000]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        assert b"loaded" in process.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(0.5)
        process.send_signal(signal.SIGINT)
        output, errors = process.communicate()
    assert (process.returncode, output.strip()) == (130, b"")
    assert b"Traceback" not in errors


@posix_only
def test_a_reader_that_leaves_causes_no_complaint(smollm_f16):
    command = [*COMMAND, "run", "-m", smollm_f16, "-p", "Write a long story.", "--temp", "0"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert len(process.stderr.readlines()) == 1
    assert process.returncode == 141


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-m", "absent.gguf"], "absent.gguf does not exist"),
        (["-m", __file__], "test_run.py is not a GGUF file"),
        (["-c", 16, "-p", "dog " * 40], "but the context holds 16"),
        (["-p", ""], "The prompt is empty"),
        (["-f", "absent.txt"], "absent.txt cannot be read"),
        (["--top-p", "1.5"], "top_p is '1.5'"),
        (["-t", "two"], "n_threads is 'two'"),
        (["--override-kv", "general.architecture=str:zebra"], "architecture 'zebra'"),
        (["--override-kv", "llama.block_count=int:3"], "blk.2.attn_norm.weight is missing"),
        (["--override-kv", "llama.block_count=3"], "is not KEY=TYPE:VALUE"),
        (["--override-kv", "tokenizer.chat_template=str:{% if"], "chat template"),
        (["-no-cnv", "-sys", "Be brief."], "leave out -i, -sys"),
    ],
)
def test_bad_input_gives_one_message(tiny_file, flags, message):
    given = {"-m": tiny_file, "-p": "fox"}
    usual = [word for flag, value in given.items() if flag not in flags for word in (flag, value)]
    done = llamaloom("run", *usual, *flags)
    assert done.returncode in (1, 2)
    assert done.stdout == ""
    assert done.stderr.count("error:") == 1
    assert message in done.stderr


def test_a_model_with_no_template_continues_a_text_but_cannot_chat(tiny_file, tmp_path):
    base = rewritten(tiny_file, tmp_path / "base.gguf", keys={"tokenizer.chat_template": None})
    flags = ["-p", "The fox", "--temp", 0, "-n", 5]
    assert llamaloom("run", "-m", base, *flags).stdout == (
        llamaloom("run", "-m", tiny_file, "-no-cnv", *flags).stdout
    )
    assert "has no chat template" in llamaloom("run", "-m", base, "-i").stderr


def test_help_imports_no_heavy_library():
    done = llamaloom("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "bench" in done.stdout
    assert "argparse" in done.stderr
    assert not re.search("numpy|pydantic|cffi|pluggy", done.stderr)


def test_a_prompt_cache_spares_the_prompt_and_is_written_only_when_asked(any_file, tmp_path):
    cache = tmp_path / "prompt.state"
    common = ["run", "-m", any_file, "--temp", 0, "-n", 5, "--prompt-cache", cache]
    first, again = (llamaloom(*common, "-p", QUESTION * 3) for _ in range(2))
    assert again.stdout == first.stdout
    assert prompt_tokens(again.stderr) == [1] != prompt_tokens(first.stderr)
    saved = cache.read_bytes()
    assert llamaloom(*common, "-p", "fox", "--prompt-cache-ro").returncode == 0
    assert cache.read_bytes() == saved


def test_a_prompt_cache_never_overwrites_another_file(tiny_file, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    done = llamaloom("run", "-m", tiny_file, "-p", "fox", "--prompt-cache", notes)
    assert (done.returncode, notes.read_text()) == (1, "mine")
    assert "is not a llamaloom state" in done.stderr


def test_a_bias_and_a_shift_have_llama_cpps_flags(tiny_file):
    flags = ["-c", 32, "-n", 80, "--context-shift", "--keep", 2, "-l", "67+99", "-l", "2-inf"]
    assert llamaloom("run", "-m", tiny_file, "-no-cnv", "-p", "a", *flags).stdout == "a" * 80 + "\n"


def test_a_prompt_cache_with_no_prompt_is_resumed(tiny_file, tmp_path):
    common = ["run", "-m", tiny_file, "--temp", 0, "-n", 5, "--prompt-cache", tmp_path / "state"]
    first = llamaloom(*common, "-p", QUESTION)
    assert llamaloom(*common, "--prompt-cache-ro").stdout == first.stdout != ""


def test_a_script_for_llama_cli_runs(tiny_file, tmp_path):
    (system := tmp_path / "system.txt").write_text("Be\\tbrief.")
    common = ["run", "--temp", 0, "-n", 5]
    plain = llamaloom(*common, "-m", tiny_file, "-sys", "Be\tbrief.", "-p", "a\nb")
    flags = [*common, "-sysf", system, "-e", "--no-warmup", "--simple-io", "--no-display-prompt"]
    env = os.environ | {"LLAMA_ARG_MODEL": str(tiny_file)}
    done = llamaloom(*flags, "--no-show-timings", "--prio", 2, "-p", r"a\nb", env=env)
    assert done.stdout == plain.stdout
    assert "--prio has no effect" in done.stderr and "tokens/s" not in done.stderr
    done = llamaloom(*flags, "--log-disable", "-i", "-mli", stdin=b"a\nb\\\n", env=env)
    assert (done.stdout, done.stderr) == (plain.stdout, "")


def test_vocab_only_checks_a_file_and_generates_nothing(tiny_file, tmp_path):
    flags = ["--check-tensors", "--vocab-only", "-p", ""]
    done = llamaloom("run", "-m", tiny_file, *flags)
    assert (done.returncode, done.stdout) == (0, "") and "every tensor is sound" in done.stderr
    (damaged := tmp_path / "damaged.gguf").write_bytes(tiny_file.read_bytes()[:-64] + b"\xff" * 64)
    done = llamaloom("run", "-m", damaged, *flags)
    assert done.returncode == 1 and "is damaged" in done.stderr
