"""What a terminal shows of an answer, wherever its chunks end."""

import io

import pytest
from rich.console import Console

from llamaloom.cli.terminal_chat.display import TerminalDisplay
from llamaloom.engine.results import Chunk
from tests.cli.screen import ROWS, Screen


def written(chunks, columns=60):
    out = io.StringIO(newline="\r\n")
    size = {"width": columns, "height": ROWS}
    console = Console(file=out, force_terminal=True, _environ={"TERM": "xterm"}, **size)
    TerminalDisplay(console).stream(chunks(out) if callable(chunks) else chunks)
    return out.getvalue()


def screen_of(output, columns=60):
    (screen := Screen(columns)).feed(output)
    return screen


def pieces(text, size):
    return [Chunk(0, text[at : at + size], [], None) for at in range(0, len(text), size)]


def shown(text, size=3):
    return screen_of(written(pieces(text, size)))


@pytest.fixture(autouse=True)
def every_chunk_is_drawn(monkeypatch):
    monkeypatch.setattr("llamaloom.cli.terminal_chat.display._REDRAW_SECONDS", -1)


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 = 24, and 2 * 3 * 4, (a+b)*c*(d), 长*宽*高",
        "b**2 - 4*a*c, x**2 + y**2, a *b* c",
        "__init__ and _private_ and snake_case_name",
        "f(*args, **kwargs), f(**a, **b), *.py or *.txt, **/src/**",
        r"\(a_1 *bc* \{x\}\), $a **b** c$, \[ x \\ y \]",
        "$$\n- b\n+ c\n* d\n$$",
        r"C:\Users\*\_new\.config and \\server\share",
        "<div>a</div> <b>x</b> <!-- y --> &amp; <T>",
        "[bold]a[/bold] [/] [link=x]y :smile: a[i][j] [t](http://u)",
        "1. a\n1. b\n7) c\n# of rows\n---\n~~x~~\n    indented",
        "|x| = 3\n|y| = 4",
        "| a | b |\n|---|---|\n| x | y | z |",
        "```python\n**a** = `b`\n| c |\n```",
    ],
)
def test_an_answer_is_shown_as_written(text):
    assert shown(text).text() == text


def test_markdown_is_styled():
    screen = shown("# Title\nA **bold `one`**, *slanted* and `x**2`.\n- **Key:** 这是**重点**啊")
    assert screen.text() == "# Title\nA bold one, slanted and x**2.\n- Key: 这是重点啊"
    assert screen.cell("Title").bold and screen.cell("bold").bold and not screen.cell("and").bold
    assert screen.cell("slanted").italics and screen.cell("x**2").fg == "cyan"


def test_code_is_highlighted_across_lines():
    screen = shown('````python\ndef f():\n    s = """\n```\nwhile\n"""\n````\nreturn')
    assert "default" != screen.cell("def").fg != screen.cell("while").fg
    assert screen.cell("while").fg == screen.cell('"""').fg
    assert screen.cell("return").fg == "default"


def test_a_table_is_aligned():
    lines = shown("| a | b |\n|:--|--:|\n| 2*3*4 | **x** |\nend").text().split("\n")
    assert (lines[1], lines[3], lines[5]) == ("│ a     │ b │", "│ 2*3*4 │ x │", "end")


def test_control_characters_are_spelled_out():
    code, spelled = "\x1b]0;A\x07\x9b2J\rb", r"\x1b]0;A\x07\x9b2J\x0db"
    text = f"{code}\r\n```sh\n{code}\n```\n| {code} |\n|---|"
    output = written([Chunk(0, "", [], None, reasoning_content=code), *pieces(text, 1)])
    assert screen_of(output).text().count(spelled) == 4
    assert not any(one in output for one in ("\x1b]", "\x07", "\x9b"))


@pytest.mark.parametrize(
    "form", ["{} ", "{}\n", "| {} |\n"], ids=["one paragraph", "many lines", "a table"]
)
def test_an_answer_taller_than_the_screen_is_there_once(form):
    words = [f"{'w' * 25}{number:02}" for number in range(3 * ROWS)]
    text = ("| head |\n|---|\n" if "|" in form else "") + "".join(map(form.format, words))
    assert [word for word in shown(text, 70).text().split() if word[0] == "w"] == words


def test_reasoning_is_dim_and_text_shows_before_its_line_ends():
    def chunks(out):
        yield Chunk(0, "", [], None, reasoning_content="Let me **see**")
        assert screen_of(out.getvalue()).text() == "Let me **see**"
        yield Chunk(0, "It is", [], None)
        assert screen_of(out.getvalue()).text() == "Let me **see**\n\nIt is"

    output = written(chunks)
    assert "\x1b[2mLet me **see**\x1b[0m" in output and "\x1b[2mIt" not in output
