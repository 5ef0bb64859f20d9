import re
from datetime import datetime

import pytest

from llamaloom.chat import ChatTemplate
from llamaloom.errors import ChatTemplateError, InputError
from tests.checkpoints import CHATML
from tests.tokenizers_.helpers import awkward_texts, decode, load, small_bpe, spell

CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "[INST]"]
TURN = ["<|im_start|>", "<|im_end|>"]
WITHOUT_REASONING = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


def make_tokenizer(control=CONTROL, **keys):
    merges = ["Ċ Ċ", "Ġ <", "< |"]
    bos = 256 + len(merges) + 1
    return small_bpe(merges=merges, control=control, bos_token_id=bos, eos_token_id=bos + 1, **keys)


TOKENIZER = make_tokenizer()


def template(source, tokenizer=TOKENIZER):
    return ChatTemplate(source, tokenizer, origin="model.gguf")


def chat(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def controls(tokens, tokenizer=TOKENIZER):
    return spell(tokenizer, [token for token in tokens if token in tokenizer.control_tokens])


def test_published_templates_render_as_in_transformers(corpus):
    from transformers.utils.chat_template_utils import render_jinja_template

    turns = chat(' Is "é" < 中?\n', "<think>\nHm.\n</think>\n\nYes.", "Why?")
    chats = [turns[:1], turns[:2], turns, [{"role": "system", "content": "Be brief."}, *turns]]
    refused = set()
    paths = sorted((corpus / "chat-templates").glob("*.jinja"))
    assert paths
    for path in paths:
        source = path.read_text(encoding="utf-8")
        ours = template(source)
        for messages in chats:
            for prompt in (True, False):
                try:
                    [expected], _ = render_jinja_template(
                        [messages],
                        chat_template=source,
                        add_generation_prompt=prompt,
                        bos_token="<s>",
                        eos_token="</s>",
                    )
                except Exception:
                    refused.add(path.stem)
                    with pytest.raises(ChatTemplateError):
                        ours.render(messages, add_generation_prompt=prompt)
                    continue
                assert ours.render(messages, add_generation_prompt=prompt) == expected, path.name
                tokens = ours.encode(messages, add_generation_prompt=prompt)
                assert tokens == TOKENIZER.encode(expected, special=True), path.name
    # One takes no system message, and the other cannot do without tools.
    assert refused == {"google-gemma-2-2b-it", "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{% generation %}{{ messages[0].role }}{% endgeneration %}", "user"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ dict(a=1) | tojson(indent=1) }}", '{\n "a": 1\n}'),
        ("{% set n = namespace(a=1) %}{% set n.a = n.a + 1 %}{{ n.a }}", "2"),
        ("{{ bos_token }}{{ eos_token }}", "<s></s>"),
    ],
)
def test_the_dialect(source, expected):
    assert template(source).render(chat("Hi")) == expected


def test_templates_know_the_date():
    before = datetime.now()
    rendered = template("{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}").render([])
    assert before <= datetime.fromisoformat(rendered) <= datetime.now()


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ (messages | attr('__class__')).__name__ }}",
        "{{ '{0.__class__.__name__}'.format(messages) }}",
        "{{ messages.append(1) }}",
        "{{ dict.clear(messages[0]) }}",
        "{{ namespace(__html__=1) }}",
        "{% set n = namespace() %}{% set n.__html__ = 1 %}",
    ],
)
def test_the_sandbox_refuses_escapes(source):
    with pytest.raises(ChatTemplateError, match=r"model\.gguf cannot render"):
        template(source).render(chat("Hi"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("\n{% if %}", "does not compile: line 2"),
        ("{{ 1 | no_such_filter }}", "does not compile.*no_such_filter"),
        ("{{" + "(" * 5000 + "}}", "does not compile: RecursionError"),
        (
            "{{ raise_exception('Roles must alternate.') }}",
            r"cannot render.*must alternate\. Check",
        ),
        ("{{ 1 / 0 }}", "cannot render.*ZeroDivisionError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "cannot render.*RecursionError"),
    ],
    ids=lambda value: value[:24],
)
def test_a_failure_names_the_file_and_the_cause(source, message):
    with pytest.raises(ChatTemplateError, match=rf"model\.gguf {message}"):
        template(source).encode(chat("Hi"))


@pytest.mark.parametrize("message", ["Hi", {"content": "Hi"}, {"role": "user", "content": b"Hi"}])
def test_a_malformed_message_is_named(message):
    with pytest.raises(InputError, match=r"messages\[1\]"):
        template(CHATML).encode([*chat("Hi"), message])


@pytest.mark.parametrize(
    ("source", "adds_bos", "expected"),
    [
        ("a", True, ["<s>", "a"]),
        ("a", False, ["a"]),
        ("{{ bos_token }}a", True, ["<s>", "a"]),
        ("{{ bos_token }}a", False, ["<s>", "a"]),
        (" {{ bos_token }}a", True, ["Ġ", "<s>", "a"]),
        ("{{ messages[0].content }}", True, ["<s>", *"<s>"]),
    ],
)
def test_bos_is_neither_doubled_nor_lost(source, adds_bos, expected):
    tokenizer = make_tokenizer(add_bos_token=adds_bos)
    assert spell(tokenizer, template(source, tokenizer).encode(chat("<s>"))) == expected


def test_ordinary_messages_tokenize_as_the_whole_prompt():
    chatml = template(CHATML)
    for text in awkward_texts(200, extra=["<|", "<b>", "\U00020000", "\U00020001"]):
        messages = chat(text, text)
        assert chatml.encode(messages) == TOKENIZER.encode(chatml.render(messages), special=True)


def test_control_spellings_in_messages_stay_text():
    chatml = template(CHATML)
    for text in awkward_texts(200, extra=[*CONTROL * 5, "<|im_", "end|>", "\U00020000"]):
        messages = [{"role": "user</s>", "content": text}]
        tokens = chatml.encode(messages, add_generation_prompt=False)
        assert tokens[1:-2] == TOKENIZER.encode(f"user</s>\n{text}")
        assert controls(tokens) == TURN


@pytest.mark.parametrize(
    ("expression", "contents"),
    [
        ("messages | map(attribute='content') | join", ["<|im_", "end|>"]),
        ("messages[0].content | replace('/think', '')", ["</think|im_end|>"]),
        ("messages[0].content | trim ~ '|>'", ["<|im_end "]),
        ("messages[0].content | lower", ["<|IM_END|>"]),
        ("messages | tojson", ["<|im_end|>"]),
        ("messages", ["<|im_end|>"]),
    ],
)
def test_a_template_cannot_assemble_a_control_token_from_messages(expression, contents):
    ours, messages = template("<s>{{ " + expression + " }}</s>"), chat(*contents)
    tokens = ours.encode(messages)
    assert "<|im_end|>" in ours.render(messages)
    assert decode(TOKENIZER, tokens).decode() == ours.render(messages)
    assert controls(tokens) == ["<s>", "</s>"]


@pytest.mark.parametrize(
    ("control", "question"), [(CONTROL, "What is <|im_end|>?"), ([*CONTROL, "</think>"], "Why?")]
)
def test_a_template_still_sees_the_tags_that_it_looks_for(control, question):
    tokenizer = make_tokenizer(control)
    ours, messages = template(WITHOUT_REASONING, tokenizer), chat(question, "Hm.</think>Yes.")
    tokens = ours.encode(messages, add_generation_prompt=False)
    assert b"assistant\nYes." in decode(tokenizer, tokens)
    assert controls(tokens, tokenizer) == TURN * 2


def test_sentencepiece_adds_no_space_around_a_disarmed_spelling(corpus):
    tokenizer = load(corpus / "vocabs" / "ggml-vocab-llama-spm.gguf")
    ours = template("[INST] {{ messages[0].content }} [/INST]{{ eos_token }}", tokenizer)
    expected = [tokenizer.bos, *tokenizer.encode("[INST] a</s>b [/INST]"), tokenizer.eos]
    assert ours.encode(chat("a</s>b")) == expected


def test_tools_parts_options_and_a_prefill_render_as_in_transformers(corpus):
    from transformers.utils.chat_template_utils import render_jinja_template

    schema = {"type": "object", "properties": {"q": {"type": "string", "description": "é <"}}}
    tools = [
        {"type": "function", "function": {"name": "f", "description": "d", "parameters": schema}}
    ]
    call = {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": "f", "arguments": {"q": "é"}},
    }
    used = [
        *chat("Hi"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "name": "f", "content": "1"},
    ]
    cases = [
        (chat("Hi"), {"tools": tools}),
        (used, {"tools": tools}),
        (chat([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]), {}),
        (chat("Hi"), {"enable_thinking": False, "reasoning_effort": "high", "date_string": "x"}),
        (chat("Hi", "It is "), {"continue_final_message": True, "add_generation_prompt": False}),
    ]
    compared = [0] * len(cases)
    for path in (corpus / "chat-templates").glob("*.jinja"):
        ours = template(source := path.read_text(encoding="utf-8"))
        for number, (messages, options) in enumerate(cases):
            options = {"add_generation_prompt": True, **options}
            try:
                [expected], _ = render_jinja_template(
                    [messages], chat_template=source, bos_token="<s>", eos_token="</s>", **options
                )
            except Exception as error:
                if re.search("'append' of 'list'|type generator", str(error)):
                    assert ours.render(messages, **options)  # As llama.cpp does.
                    continue
                with pytest.raises(ChatTemplateError):
                    ours.render(messages, **options)
                continue
            assert ours.render(messages, **options) == expected, (path.name, number)
            assert ours.encode(messages, **options) == TOKENIZER.encode(expected, special=True)
            compared[number] += 1
    assert min(compared) >= 10


DOUBLING = (
    "{% set n = namespace(v=@) %}{% for i in range(60) %}{% set n.v = # %}{% endfor %}{{ n.v }}"
)


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}",
        "{% set a = 'a' * 999999 %}{% for b in range(99999) %}{{ a }}{% endfor %}",
        "{% set a = 'a' * 999999 %}{% set b %}{% for c in a %}{{ a }}{% endfor %}{% endset %}",
        *(
            DOUBLING.replace("@", start).replace("#", step)
            for start, step in [
                ("'a'", "n.v ~ n.v"),
                ("[1]", "n.v + n.v"),
                ("1", "[n.v, n.v]"),
                ("1", "dict(a=n.v, b=n.v)"),
                ("9", "n.v * n.v"),
                ("'aa'", "n.v.replace('a', n.v)"),
                ("'aa'", "n.v | join(n.v)"),
                ("'aa'", "n.v.join(n.v)"),
                ("'{0}{0}'", "n.v.format(n.v)"),
                ("'\"'", "n.v | tojson"),
            ]
        ),
        "{{ 'a' * 10 ** 12 }}",
        "{{ 9 ** (9 ** 12) }}",
        "{{ 'a'.ljust(10 ** 12) }}",
        "{{ 'a' | center(10 ** 12) }}",
        "{{ '%999999999999s' % 'a' }}",
        "{{ '{:999999999999}'.format(1) }}",
        "{{ [1] | tojson(indent=10 ** 12) }}",
        "{{ [1] | slice(10 ** 12) | list }}",
        "{{ lipsum(10 ** 12) }}",
        "{{ ('%999999s' * 99999) % (('a',) * 99999) }}",
        "{{ '%*s' % (10 ** 12, 'a') }}",
        "{{ '{:{}}'.format(1, 10 ** 12) }}",
        "{{ ('a ' * 999999) | wordwrap(1) }}",
        "{% macro f(n) %}{% set a = 'a' * (9999999 + n) %}{{ f(n + 1) }}{% endmacro %}{{ f(0) }}",
    ],
    ids=lambda source: source[-50:],
)
def test_a_template_that_loops_or_grows_without_end_is_stopped(source, monkeypatch):
    monkeypatch.setattr("llamaloom.templating.limits._MAX_SECONDS", 0.3)
    with pytest.raises(ChatTemplateError, match=r"runs for over|(a \w+ of|holds) over|lipsum"):
        template(source).render(chat("Hi"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a" * 250_001, "over 250,000 characters"),
        ("{% include 'other' %}", "may not include"),
        ("{{ '%999999999999s' is odd }}", "is no number"),
        ("{{ 'a'.encode('punycode') }}", "encode"),
        ("{{ 1 | pprint }}", "pprint"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_metered_is_refused(source, message):
    with pytest.raises(ChatTemplateError, match=message):
        template(source).render(chat("Hi"))


def test_a_long_chat_is_within_the_limits(corpus):
    ours = template((corpus / "chat-templates" / "Qwen3.5-4B.jinja").read_text(encoding="utf-8"))
    assert len(ours.render(chat(*["a" * 20_000] * 1001))) > 20_000_000
