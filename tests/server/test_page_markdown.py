"""What the chat page makes of a model's text."""

import re

import pytest

from tests.server.page_helpers import Tab, chromium, modelless_server

_RENDER = """async (texts) => {
  const { markdown } = await import("./page/markdown.js");
  const root = document.getElementById("transcript");
  root.className = "markdown";
  return texts.map((text) => {
    root.replaceChildren(...markdown(text));
    const all = (selector) => [...root.querySelectorAll(selector)];
    for (const node of all("figcaption")) node.remove();
    return {
      text: root.textContent,
      tags: all("*").map((node) => node.localName),
      tex: all("annotation").map((node) => node.textContent.trim()),
      stressed: all("em, strong").map((node) => node.textContent),
    };
  });
}"""
AS_WRITTEN = r"""
2*3*4 = 24
b**2 - 4*a*c and x**2 + y**2 = z**2
(a+b)*(c+d)*(e+f), 2*-3*.5, π*r*r, x**-1 * y**-1, a[i]*b[j]*c and 2 * 3 * 4
C:\Users\_me\.config\*.txt, D:\#1\$RECYCLE.BIN\[old]\ and \\server\share\_a_
.\_build\_static\ or %APPDATA%\_x_
src/*.py, lib/*.js, **/*.md, docs/**/a and *.*
pkg/__init__.py, __name__ == "__main__", /_next_/ and snake_case_name
def f(*args, **kwargs)
It costs $5, or $10 with tax, so $5-$10 or 5$ and 6$.
$HOME/bin:$PATH and ${A}${B}
\frac{a_1}{b_2} \, \{x\} \\ \alpha \( unclosed
$\nosuchcommand{a*b*c}\_$
handlers[i](event), Vec<String>, main.py and <b>bold</b>
[1]: a-footnote
""".strip().splitlines()


@pytest.fixture(scope="module")
def tab():
    with modelless_server() as url, chromium() as browser:
        yield Tab(browser.new_context()).open(url)


@pytest.fixture
def render(tab):
    def rendered(texts, field):
        results = tab.page.evaluate(_RENDER, list(texts))
        return {text: result[field] for text, result in zip(texts, results, strict=True)}

    yield rendered
    tab.check()


def test_arithmetic_and_paths_show_as_written(render):
    assert render(AS_WRITTEN, "text") == {text: text for text in AS_WRITTEN}
    in_bold = {f"**So {text} too**": f"So {text} too" for text in AS_WRITTEN[:5]}
    assert render(in_bold, "text") == in_bold


def test_emphasis_and_escapes_still_work(render):
    stressed = {
        "**Note:** *a*, _b_, (**c**) and **2*3*4**.": ["Note:", "a", "b", "c", "2*3*4"],
        "**N**ational, **well**-known": ["N", "well"],
        "这是**重要**的": ["重要"],
        r"**/usr/bin/**, **C:\dir\** and **src/**.": ["/usr/bin/", "C:\\dir\\", "src/"],
    }
    assert render(stressed, "stressed") == stressed
    escaped = {r"\*a\* snake\_case \$5": "*a* snake_case $5"}
    assert render(escaped, "text") == escaped


def test_mathematics_is_typeset(render, tab):
    formulas = {
        r"$a_1 * b_2 * c$, \( \{x\} \) and $ \pi r $ for $5": ["a_1 * b_2 * c", r"\{x\}", r"\pi r"],
        "So\n$$\na\n+ b\n$$\nand $$c$$ too": ["a\n+ b", "c"],
        "1. So:\n   \\[\n   a\n   - b\n   \\]": ["a\n- b"],
        r"\begin{align} a \\ b \end{align}": [r"\begin{align} a \\ b \end{align}"],
        "`$a$`\n```\n$$b$$\n```": [],
        r"$50% \cdot \frac{1}{2}$": [r"50\% \cdot \frac{1}{2}"],
    }
    assert render(formulas, "tex") == formulas
    assert tab.page.evaluate("document.fonts.load('1em KaTeX_Main').then(({ length }) => length)")
    # The policy forbids style attributes, which would leave the two at one height.
    one, two = (tab.page.locator(".katex-html .mfrac").get_by_text(n, exact=True) for n in "12")
    assert one.bounding_box()["y"] + 8 < two.bounding_box()["y"]


def test_tex_and_code_make_no_link_image_or_script(render):
    texts = [
        r"$\href{javascript:x}{a} \url{http://localhost/x} \includegraphics{http://localhost/x}$",
        r"$\text{<img src=x>}$ $\def\a{\a\a}\a$",
        "```html\n<script>x</script><img src=x>\n```",
    ]
    for tags in render(texts, "tags").values():
        assert not {"a", "img", "script", "mglyph"} & set(tags)


def test_no_letter_is_lost_from_any_prefix_or_pile_of_marks(render):
    text = "# H\n1. ***A** B* [C](http://x) `D`\n   ```\n   E\n> |F|\n> |-|\n> |G|I|\n---\n\\[J"
    prefixes = [text[:end] for end in range(len(text) + 1)]
    marks = "*A ", "[", "[A](", "**A*", "`A``", "$", "\\(", "\\[\n", "|-\n"
    piles = [mark * 2000 + "A" for mark in marks] + ["*" * 5000 + " A", "*A " * 900 + "A* " * 900]
    piles += ["> " * 5000 + "A", "- " * 5000 + "A"]
    for source, shown in render(prefixes + piles, "text").items():
        assert re.findall("[A-Z]", shown) == re.findall("[A-Z]", source), source[:80]
