"""Which format a template gets, and that what a model wrote comes back in the next prompt."""

import random
import re
from types import SimpleNamespace

import pytest

from llamaloom.chat.template import TemplateRenderer
from llamaloom.config.chat import ChatOptions
from llamaloom.errors import ChatTemplateError
from llamaloom.hookspecs import ChatFormat
from llamaloom.plugins import installed_plugins
from tests.chat.test_derived_formats import (
    NESTED,
    QUESTION,
    THOUGHT,
    TOOLS,
    allows,
    chat_of,
    parts,
    plain_jinja,
    read,
    sources,
    written,
)
from tests.samplers.helpers import Walk

KIMI = "<|tool_call_begin|>functions.search:7<|tool_call_argument_begin|>{}<|tool_call_end|>"
KIMI = f"<|tool_calls_section_begin|>{KIMI}<|tool_calls_section_end|>"
LFM = '<|tool_call_start|>[search(text="a\\"b", exact=True), search_all()]<|tool_call_end|>'


def template(call, *, before="", between="", after="", thought=("", "")):
    return (
        "{{ tools|tojson }}{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id }}\n"
        f"{{% if m.reasoning_content %}}{thought[0]}{{{{ m.reasoning_content }}}}{thought[1]}"
        "{% endif %}{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{{{{ {before!r} if loop.first else {between!r} }}}}{call}"
        f"{{{{ {after!r} if loop.last else '' }}}}{{% endfor %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def following(chat, reply):
    """The prompt after a client has sent this reply back, with a result for each call."""
    calls = [
        {"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in reply.calls
    ]
    results = [{"role": "tool", "tool_call_id": c.id, "content": "Result"} for c in reply.calls]
    message = {"role": "assistant", "content": reply.text, "tool_calls": calls}
    return chat.prepare([QUESTION, message, *results], ChatOptions(tools=TOOLS))


PUBLISHED_KIMI = template(
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ f.arguments|tojson }}"
    "<|tool_call_end|>",
    before="<|tool_calls_section_begin|>",
    after="<|tool_calls_section_end|>",
)


@pytest.mark.parametrize(
    ("name", "text", "id"),
    [
        (None, KIMI, "functions.search:7"),
        ("Kimi-K2-Instruct", KIMI.replace("7", "0"), "functions.search:0"),
        (
            "Mistral-Small-3.2-24B-Instruct-2506",
            '[TOOL_CALLS]search[CALL_ID]a1B2c3D4e[ARGS]{"count": 1}',
            "a1B2c3D4e",
        ),
        (
            "mistralai-Mistral-Nemo-Instruct-2407",
            '[TOOL_CALLS][{"name": "search", "arguments": {"count": 1}, "id": "a1B2c3D4e"}]',
            "a1B2c3D4e",
        ),
        (
            "upstage-Solar-Open-100B",
            "<|tool_calls|><|tool_call:begin|>a1b2c3d4e5<|tool_call:name|>search<|tool_call:args|>"
            "{}<|tool_call:end|>",
            "a1b2c3d4e5",
        ),
        ("LFM2-8B-A1B", f"Well.{LFM}", None),
        ("LFM2.5-Instruct", LFM, None),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            '<|tool_call|>[{"name": "search", "arguments": {"text": "é"}}]',
            None,
        ),
        (
            "fireworks-ai-llama-3-firefunction-v2",
            ' functools[{"name": "search", "arguments": {"text": "é"}}]',
            None,
        ),
    ],
)
def test_the_next_prompt_has_the_tokens_that_the_model_wrote(name, text, id):
    source = sources()[name] if name else PUBLISHED_KIMI
    tokenizer, chat = chat_of(source + "{# <|tool_call_start|><|tool_call_end|> #}")
    turn = chat.prepare([QUESTION], ChatOptions(tools=TOOLS))
    assert allows(Walk(tokenizer, frame=turn.frame), text)
    replies = read(turn, text), read(turn, [text])
    assert replies[0].calls[0].id != replies[1].calls[0].id
    for reply in replies:
        assert re.fullmatch(r"\w{9,40}", reply.calls[0].id)
        later = following(chat, reply)
        wrote = tokenizer.encode(text, special=True)
        assert "".join(map(chr, wrote)) in "".join(map(chr, later.tokens))
        assert "search_all" in later.render().partition(text)[0]
        assert id is None or id in later.render().partition(text)[2]


def test_calls_from_another_model_are_numbered_for_kimi():
    calls = [SimpleNamespace(id=id, name="search", arguments="{}") for id in ("call_a", "toolu_1")]
    prompt = following(chat_of(PUBLISHED_KIMI)[1], SimpleNamespace(text="", calls=calls)).render()
    assert re.findall(r"functions\.search:(\w+)", prompt) == ["0", "1", "0", "1"]


@pytest.mark.parametrize("seed", range(24))
def test_an_invented_format_needs_no_code(seed):
    chance = random.Random(seed)

    def pair():
        word = "".join(chance.choices("abcdefgh", k=5))
        shapes = ("<{}>", "</{}>"), ("<|{}_begin|>", "<|{}_end|>"), ("[{}]", "[/{}]")
        return [s.format(word.upper() if s[0] == "[" else word) for s in chance.choice(shapes)]

    space, call, key, value = chance.choice(["", "\n"]), pair(), pair(), pair()
    each = "{% for k, v in f.arguments.items() %}"
    middle = chance.choice(
        [
            '{"fn": "{{ f.name }}", "input": {{ f.arguments|tojson }}}',
            '{ "{{ f.name }}": {{ f.arguments|tojson(indent=1) }} }',
            "{{ f.name }}" + key[0] + "{{ f.arguments|tojson }}",
            "{{ f.name }}("
            + each
            + "{{ k }}={{ v|tojson }}{{ ', ' * (not loop.last) }}{% endfor %})",
            f"{{{{ f.name }}}}{each}{key[0]}{{{{ k }}}}{key[1]}{value[0]}"
            f"{{{{ v if v is string else v|tojson }}}}{value[1]}{{% endfor %}}",
        ]
    )
    before, after = chance.choice([pair(), ("", "")])
    source = template(
        space.join([call[0], middle, call[1]]),
        before=before,
        between=chance.choice([space, ", "]),
        after=after,
        thought=pair(),
    )
    tokenizer, chat = chat_of(source, control=seed % 2 == 0)
    turn = chat.prepare([QUESTION], ChatOptions(tools=TOOLS))
    expected = THOUGHT, "So.", [("search", NESTED | {"text": 'a "b"\n'}), ("search_all", {})]
    reply = written("", plain_jinja(source), {}, *expected)
    assert parts(read(turn, reply)) == parts(read(turn, [reply])) == expected
    assert allows(Walk(tokenizer, frame=turn.frame), reply)


def test_a_declared_format_wins_unless_it_is_tentative():
    class Mine(ChatFormat):
        signs = ("<use ",)
        calls = ("<mine @name>@arguments",)

    usual = installed_plugins().chat_formats
    formats = {name: usual.load(name) for name in usual.names} | {"mine": Mine}
    plugins = SimpleNamespace(chat_formats=SimpleNamespace(names=list(formats), load=formats.get))
    plugins.chat_templates = installed_plugins().chat_templates
    source = template("<use {{ f.name }}>{{ f.arguments|tojson }}</use>")
    assert chat_of(source, plugins=plugins)[1].detected().format is Mine
    Mine.tentative = True
    found = chat_of(source, plugins=plugins)[1].detected()
    assert (found.name, found.format.calls) == ("derived", ("<use @name>@arguments</use>",))


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (
            {"chat_template_kwargs": {"tool_call_format": "json"}},
            "A</ifm|think><ifm|tool_calls>\n<ifm|tool_call>"
            '{"name": "search", "arguments": {}}</ifm|tool_call>\n</ifm|tool_calls>',
        ),
        (
            {"reasoning_effort": "low"},
            "A</ifm|think_faster><ifm|tool_calls>\n<ifm|tool_call>search\n</ifm|tool_call>\n"
            "</ifm|tool_calls>",
        ),
    ],
)
def test_a_templates_variables_may_choose_the_format(options, text):
    chat = chat_of(sources()["IFM-K2-Horizon"])[1]
    turn = chat.prepare([QUESTION], ChatOptions(tools=TOOLS, **options))
    assert parts(read(turn, text)) == ("A", "", [("search", {})])


@pytest.mark.parametrize(
    "call",
    [
        "{{ raise_exception('no') }}",
        "{{ f.name }}{{ f.arguments|tojson }}",  # It could not be told from text.
        "<c>{{ f.arguments|tojson }}{{ f.name }}</c>",
        "<c>{{ f.name }}{{ f.arguments.values()|join }}</c>",
        "<c>{{ f.name }} {{ f.arguments|tojson }}{{ f.arguments|tojson }}</c>",
        "<c>{{ f.name }}{% for k, v in f.arguments.items() %} {{ k }} {{ v }}{% endfor %}</c>",
        "{{ 'x' * 10**6 }}{{ f.name }}{{ f.arguments|tojson }}",
    ],
)
def test_calls_that_cannot_be_read_back_get_the_generic_format(call):
    chat = chat_of(template(call))[1]
    assert chat.detected().name == "generic"
    assert "You can call" in chat.prepare([QUESTION], ChatOptions(tools=TOOLS)).render()


def test_probes_wait_for_the_first_chat_and_run_once(monkeypatch):
    renders, render = [], TemplateRenderer.render
    monkeypatch.setattr(
        TemplateRenderer,
        "render",
        lambda *given, **more: renders.append(1) or render(*given, **more),
    )
    chat = chat_of(template("<use {{ f.name }}>{{ f.arguments|tojson }}</use>"))[1]
    assert not renders
    chat.prepare([QUESTION], ChatOptions(tools=TOOLS))
    first = len(renders)
    chat.prepare([QUESTION], ChatOptions(tools=TOOLS, reasoning=False))
    assert len(renders) == first > 0


def test_a_queue_in_a_namespace_changes_no_list():
    def render(source):
        start = "{% set ns = namespace(q=messages) %}"
        return TemplateRenderer(start + source, origin="x").render([QUESTION])

    queue = "{% set _ = ns.q.append(5) %}{% set x = ns.q.pop(0) %}"
    assert render(queue + "{{ x.role }} {{ ns.q }} {{ messages|length }}") == "user [5] 1"
    with pytest.raises(ChatTemplateError):
        render("{% set m = {'q': messages} %}{% set _ = m.q.append(1) %}")


@pytest.mark.parametrize(
    ("name", "shown", "end"),
    [
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK]So.[TOOL", "_RESULTS]"),
        ("LFM2.5-8B-A1B", "<think>Hm.</think>So.<|tool_call_start|>", "assistant\n"),
        ("upstage-Solar-Open-100B", "<|think|>Hm.<|end|>", "<|begin|>assistant"),
        ("google-gemma-4-31B-it", "Hm.\n\nSo.\n<channel|><|tool_call>", "<tool_response|>"),
    ],
)
@pytest.mark.parametrize("text", ["So.", [{"type": "text", "text": "So."}]], ids=["text", "parts"])
def test_earlier_reasoning_reaches_a_template_in_its_own_form(name, shown, end, text):
    call = {"id": "a", "function": {"name": "search", "arguments": "{}"}}
    said = {"role": "assistant", "content": text, "reasoning_content": "Hm.", "tool_calls": [call]}
    messages = [QUESTION, said, {"role": "tool", "tool_call_id": "a", "content": "Result"}]
    prompt = chat_of(sources()[name])[1].prepare(messages, ChatOptions(tools=TOOLS)).render()
    assert shown in prompt
    assert prompt.endswith(end)


@pytest.mark.parametrize(
    ("answer", "shown"),
    [([{"role": "assistant", "content": "Done."}], "One.\n\nTwo.\n\nDone."), ([], "One.\n\nTwo.")],
)
def test_gemma_keeps_the_texts_before_the_calls_of_an_earlier_turn(answer, shown):
    messages = [QUESTION]
    for text in "One.", "Two.":
        call = {"id": text, "function": {"name": "search", "arguments": "{}"}}
        messages.append({"role": "assistant", "content": text, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": text, "content": "Result"})
    chat = chat_of(sources()["google-gemma-4-31B-it"])[1]
    prompt = chat.prepare([*messages, *answer, QUESTION], ChatOptions(tools=TOOLS)).render()
    assert f"<tool_response|>{shown}<turn|>\n<|turn>user" in prompt
    assert prompt.count("<|turn>") == prompt.count("<turn|>") + 1


def test_reasoning_that_is_a_part_of_the_content_can_be_continued():
    chat = chat_of(sources()["mistralai-Ministral-3-14B-Reasoning-2512"])[1]
    begun = {"role": "assistant", "content": "", "reasoning_content": "Hm, so"}
    turn = chat.prepare([QUESTION, begun], ChatOptions())
    assert turn.render().endswith("[THINK]Hm, so")
    assert parts(read(turn, "it is.[/THINK]Yes")) == ("it is.", "Yes", [])


def test_an_ending_is_dropped_only_at_the_end():
    turn = chat_of(sources()["GigaChat3.1-10B-A1.8B"])[1].prepare([QUESTION], ChatOptions())
    text = "A <|message_sep|> B"
    for chunks in [f"{text}<|message_sep|>\n\n"], f"{text}<|message_sep|>\n\n":
        assert read(turn, chunks).text == text
