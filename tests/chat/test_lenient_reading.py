"""Replies that stray from their template's form, as models are reported to write them."""

import itertools
import random
import re

import pytest

from llamaloom.chat.call_variants import calls_in_reasoning
from llamaloom.config.chat import ChatOptions
from llamaloom.engine.decoding.detokenizer import StopStrings
from llamaloom.engine.decoding.replies import Reply
from llamaloom.hookspecs import Notation
from tests.chat.test_formats import QUESTION, chat_of, read, read_at_every_cut
from tests.chat.test_placement import NO_CHATS
from tests.llama_source import template_paths
from tests.samplers.helpers import Walk

NUMBER = {"type": "integer", "description": "A number."}
SCHEMA = {"type": "object", "properties": {"n": NUMBER}, "required": ["n"]}
TOOLS = [{"name": "get", "parameters": SCHEMA}, {"name": "get_all"}]
GET = ("get", {"n": 7})
INNER = "<function=get>\n<parameter=n>\n7\n</parameter>\n</function>"
XML = f"<tool_call>\n{INNER}\n</tool_call>"
QWEN = "Qwen3.5-4B"
# For each template: what opens reasoning in a reply, what closes it, and a call.
THINKERS = {
    QWEN: ("", "</think>", XML),
    "Qwen-Qwen3-0.6B": (
        "<think>",
        "</think>",
        '<tool_call>\n{"name": "get", "arguments": {"n": 7}}\n</tool_call>',
    ),
    "GLM-4.6": (
        "<think>",
        "</think>",
        "<tool_call>get\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
    ),
    "google-gemma-4-31B-it": (
        "<|channel>thought\n",
        "<channel|>",
        "<|tool_call>call:get{n:7}<tool_call|>",
    ),
    "mistralai-Ministral-3-14B-Reasoning-2512": (
        "[THINK]",
        "[/THINK]",
        '[TOOL_CALLS]get[ARGS]{"n": 7}',
    ),
    "deepseek-ai-DeepSeek-V3.1": (
        "",
        "</think>",
        '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get<｜tool▁sep｜>{"n": 7}<｜tool▁call▁end｜>'
        "<｜tool▁calls▁end｜>",
    ),
}


@pytest.fixture(params=[True, False], ids=["control", "text"])
def start(request):
    paths = {path.stem: path for path in template_paths()}

    def start(name, **options):
        tokenizer, chat = chat_of(paths[name], control=request.param)
        options = {"tools": TOOLS, "reasoning": name in THINKERS or None} | options
        turn = chat.prepare([QUESTION], ChatOptions(**options))
        return turn, Walk(tokenizer, frame=turn.frame)

    return start


@pytest.mark.parametrize("name", THINKERS)
def test_calls_in_the_reasoning_count_only_if_the_reply_ends_with_them(start, name):
    (opener, closer, call), (turn, walk) = THINKERS[name], start(name)
    assert calls_in_reasoning(turn.syntax.format)
    for text, expected in {
        f"Hm.\n\n{call}": ("", "Hm.", [GET]),
        f"Hm.\n{call}\n{closer}\n": ("", "Hm.", [GET]),
        f"Hm. {call}\n{closer}No.": ("No.", f"Hm. {call}", []),
        f"{call} or not?{closer}": ("", f"{call} or not?", []),
        f"{call}{closer}{call}": ("", call, [GET]),
        f"{call} is it: {call}": ("", f"{call} is it:", [GET]),
    }.items():
        assert read(turn, opener + text) == read(turn, [opener + text]) == expected
        assert walk.accepts(opener + text), text
    for text in "Hm.", f"{call} Hm.", call.replace("7", "x"):
        assert not walk.accepts(opener + text), text


def test_every_format_reads_calls_in_its_reasoning_and_without_their_opening_tags(start):
    seen, early, unwrapped = set(), 0, 0
    for path in template_paths():
        if NO_CHATS.search(path.stem):
            continue
        turn, walk = start(path.stem, reasoning=True)
        syntax, form = turn.syntax, turn.syntax.format
        if (key := (form.before, form.calls, syntax.reasoning)) in seen:
            continue
        seen.add(key)
        filled = {"@name": "get_all", "@index": "0", "@id": "a1b2c3d4e"}
        filled["@arguments"] = "{}" if isinstance(form.arguments, Notation | None) else ""
        call = form.before + form.calls[0] + form.after
        for placeholder, value in filled.items():
            call = call.replace(placeholder, value)
        opener, closer = syntax.reasoning or ("", "")
        opener = "" if syntax.start == "reasoning" else opener
        texts = []
        if syntax.reasoning and syntax.start != "reasoned" and calls_in_reasoning(form):
            texts.append((f"{opener}Hm. {call}", "Hm."))
            early += 1
        if match := re.match(r"\s*<[^<>]+>\s*(<[^<>]*get_all)", call):
            lead = closer if syntax.start == "reasoning" else ""
            texts.append((lead + call[match.start(1) :], ""))
            unwrapped += 1
        for text, reasoning in texts:
            expected = "", reasoning, [("get_all", {})]
            assert read(turn, text) == read(turn, [text]) == expected, (path.stem, text)
            assert walk.accepts(text), (path.stem, text)
    assert early >= 15 and unwrapped >= 5


def test_several_calls_in_the_reasoning(start):
    text = f"Hm.\n{XML}\n{XML.replace('7', '8')}"
    turn, walk = start(QWEN)
    assert read_at_every_cut(turn, text) == ("", "Hm.", [GET, ("get", {"n": 8})])
    assert walk.accepts(text)
    assert read(start(QWEN, parallel_tool_calls=False)[0], text)[2] == [GET]


@pytest.mark.parametrize("mention", ["<function=put>", "<function=getter> x", "<function="])
def test_a_tag_that_names_no_tool_is_text(start, mention):
    turn, walk = start(QWEN)
    text = f"As in {mention}</think>So {mention}"
    assert read_at_every_cut(turn, text) == (f"So {mention}", f"As in {mention}", [])
    assert walk.accepts(text)


def test_reasoning_that_is_cut_off_has_no_calls(start):
    turn, text = start(QWEN)[0], f"Hm.\n{XML}"
    for cut in range(len(text) + 1):
        parts = Reply(turn).add(text[:cut], final=True, cut=True)
        assert parts == ("", text[:cut].rstrip(), [])


def test_reasoning_that_stays_in_the_answer_may_have_calls_too(start):
    turn, _ = start(QWEN, reasoning_format="none")
    assert read_at_every_cut(turn, f"Hm.\n{XML}\n</think>") == ("Hm.\n</think>", "", [GET])
    mused = f"Hm.\n{XML}\n</think>\nNo."
    assert read_at_every_cut(turn, mused) == (mused, "", [])


def test_a_budget_ends_the_reasoning_only_where_the_grammar_allows(start):
    turn, walk = start(QWEN, reasoning_budget=1)
    text, closed = f"Hm. {XML} Or not.", []
    parser = turn.output_parser(constrained=False)
    for at, character in enumerate(text, 1):
        parser.push(character)
        if closing := parser.closing():
            closed.append(text[:at] + "".join(closing))
    assert closed[0].startswith("H\n") and closed[-1].startswith(text)
    assert all(walk.accepts(one + "A") for one in closed)


@pytest.mark.parametrize("closer", ["\n</tool_call>", ""])
@pytest.mark.parametrize(("name", "lead"), [("Qwen3-Coder", ""), (QWEN, "</think>")])
def test_a_call_may_lack_its_opening_tag(start, name, lead, closer):
    turn, walk = start(name)
    for text, expected in {
        INNER + closer: ("", "", [GET]),
        f"Let me look.\n\n{INNER}{closer}\n{XML}\n{INNER}{closer}": ("Let me look.", "", [GET] * 3),
    }.items():
        assert read_at_every_cut(turn, lead + text) == expected
        assert walk.accepts(lead + text)
        assert not walk.accepts(lead + text.replace("7", "x", 1))


def test_calls_may_lack_the_tag_before_them_all(start):
    name = "deepseek-ai-DeepSeek-V3.1"
    turn, walk = start(name)
    text = "Hm.</think>So." + THINKERS[name][2].removeprefix("<｜tool▁calls▁begin｜>")
    assert read_at_every_cut(turn, text) == ("So.", "Hm.", [GET])
    assert walk.accepts(text)


@pytest.mark.parametrize("kind", ["", " json", " code", " <|constrain|>json", "<|constrain|>json"])
def test_the_headers_of_gpt_oss(start, kind):
    turn, walk = start("openai-gpt-oss-120b")
    reasoned = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    for channel, lead in itertools.product(["commentary", "analysis"], ["", reasoned]):
        for header in (
            f"<|channel|>{channel} to=functions.get",
            f" to=functions.get<|channel|>{channel}",
        ):
            text = f'{lead}{header}{kind}<|message|>{{"n":7}}'
            assert read(turn, text) == read(turn, [text]) == ("", "Hm." if lead else "", [GET])
            assert walk.accepts(text), text
    assert not walk.accepts('<|channel|>analysis to=functions.getjson<|message|>{"n":7}')


def test_stop_strings_end_only_the_answer(start):
    turn, numbers = start(QWEN)[0], random.Random(0)
    for _ in range(150):
        thought, answer = ("".join(numbers.choices("ab7 ", k=8)).strip() for _ in range(2))
        stops = ["".join(numbers.choices("ab7<", k=numbers.randint(1, 3))) for _ in range(2)]
        text = f"{thought}\n</think>\n\n{answer}\n{XML}"
        # The first to be complete wins, as the text comes letter by letter.
        ends = [(answer.find(one) + len(one), answer.find(one)) for one in stops if one in answer]
        reply = Reply(turn, StopStrings(stops))
        streamed = [*map(reply.add, text), reply.add("", final=True)]
        whole = reply.whole()
        assert whole.text == "".join(parts.text for parts in streamed)
        assert whole.text == (answer[: min(ends)[1]] if ends else answer)
        assert (whole.reasoning, len(whole.calls)) == (thought, 0 if ends else 1)
        assert bool(reply.stopped) == bool(ends)
