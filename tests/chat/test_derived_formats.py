"""Every template of llama.cpp: what plain Jinja makes it write is read back and allowed."""

import functools
import json
import re
from types import SimpleNamespace

import jinja2

from llamaloom.chat import Chat
from llamaloom.config.chat import ChatOptions
from llamaloom.engine.decoding.replies import Reply
from llamaloom.plugins import installed_plugins
from tests.llama_source import template_paths
from tests.samplers.helpers import Walk
from tests.tokenizers_.helpers import small_bpe

NO_CHAT = {
    # They turn a text into a speech model's prompt.
    *("MiniMaxAI-MiniMax-Music3-tts", "Zyphra-ZONOS3-Mini-tts"),
    *("hexgrad-Kokoro-82M-tts", "n4ze3m-tiny-voca-tts"),
    "google-translategemma-4b-it",  # It takes a text with two language codes.
}
NO_CALLS = {
    # They know nothing of tools.
    "HuggingFaceTB-SmolLM3-3B": "generic",
    "Qwen3-ASR": "generic",
    "google-gemma-2-2b-it": "generic",
    "llama-cpp-rwkv-world": "generic",
    "microsoft-Phi-3.5-mini-instruct": "generic",
    # They list the tools, and expect earlier calls in a message's content.
    "LFM2-8B-A1B": "lfm2",
    "LFM2.5-Instruct": "lfm2",
    "ibm-granite-granite-3.3-2B-Instruct": "granite3",
}
ARGUMENTS_AS_TEXT = "deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "meetkai-functionary-medium-v3.2"
# The tokens with which these models end a reply, but for `<|end|>`, which not all do.
ENDS = re.compile(
    r"<\|(?:im_end|eot|eot_id|eom_id|end_of_text|return|calls?|end_of_msg|role_end|ifm\|im_end"
    r"|END_OF_TURN_TOKEN|content_model_end_sampling|observation|assistant_end)\|>|</s>|\[e~\["
    r"|<｜(?:end▁of▁sentence|hy_eos:opensource)｜>|<seed:eos>|<turn\|>|<\|tool_response>"
    r"|<end_of_(?:turn|sentence)>|</assistant>|<SPECIAL_12>|<sep>"
)
MARK = re.compile(
    r"\]<\]minimax\[>\[|｜DSML｜|<[|｜](?!DSML)[^<>\s]*>|<\w+\|>|\[/?[A-Z_]{4,}\]"
    r"|</?(?:\w+[:|])?(?:tool_calls?|think|arg_\w+)>"
)
STRING = {"type": "string", "description": "x"}
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "label": STRING}}
PROPERTIES = {
    "text": STRING,
    "digits": STRING,
    "count": {"type": "integer", "description": "x"},
    "exact": {"type": "boolean", "description": "x"},
    "points": {"type": "array", "items": POINT, "description": "x"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "x",
            "parameters": {"type": "object", "properties": properties, "required": []},
        },
    }
    for name, properties in (("search", PROPERTIES), ("search_all", {}), ("all_users", {}))
]
AWKWARD = ' a "b" {c}] é🦙 <d> </e> & it\'s\n\n  f: g,\n'
NESTED = {"count": -7, "exact": True, "points": [{"x": 1.5, "label": "p q"}, {"x": 2}]}
THOUGHT, TEXT = "Hm, a < b.", "Look: 1 < 2."
REPLIES = {
    "one": ("", "", [("search", {"text": AWKWARD, "digits": "042"})]),
    "several": (THOUGHT, "", [("search", NESTED), ("search_all", {}), ("all_users", {})]),
    "after text": (THOUGHT, TEXT, [("search_all", {})]),
    "answer": (THOUGHT, TEXT, []),
    "plain answer": ("", TEXT, []),
}
QUESTION = {"role": "user", "content": "Question?"}


@functools.cache
def sources():
    return {path.stem: path.read_text("utf-8") for path in template_paths()}


def chat_of(source, *, control=True, plugins=None):
    """With the marks as control tokens, or as plain text."""
    ends = {"</s>", "<｜hy_eos:opensource｜>", *ENDS.findall(source)}
    marks = set(MARK.findall(source)) if control else set()
    names = ["<s>", "</s>", *sorted((marks | ends) - {"</s>"})]
    tokenizer = small_bpe(control=names, bos_token_id=257, eos_token_id=258)
    tokenizer.end_tokens = frozenset(257 + names.index(end) for end in ends)
    file = SimpleNamespace(metadata={"tokenizer.chat_template": source}, path="model.gguf")
    return tokenizer, Chat(tokenizer, file, plugins or installed_plugins())


def fail(message):
    raise jinja2.TemplateError(message)


@functools.cache
def plain_jinja(source):
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, default=list, **options
    )
    environment.globals |= {"raise_exception": fail, "strftime_now": str, "tools": TOOLS}
    environment.globals |= {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "functions": "",
        "datetime": "",
    }
    return environment.from_string(re.sub(r"{%-? *(end)?generation *-?%}", "", source))


def written(name, template, variables, thought, text, calls):
    """A reply as the template writes it."""
    spell = json.dumps if name in ARGUMENTS_AS_TEXT else dict
    message = {"role": "assistant", "content": text}
    if calls:
        message["tool_calls"] = [
            {"id": f"abcdefgh{n}", "type": "function", "function": function}
            for n, function in enumerate({"name": f, "arguments": spell(a)} for f, a in calls)
        ]
        if not text and re.search("R1-Distill|Inkling$", name):
            message["content"] = None
    if thought or "IFM" in name:
        message |= dict.fromkeys(["reasoning_content", "thinking", "reasoning"], thought)
    prompt, whole = (
        template.render(messages=messages, add_generation_prompt=not messages[1:], **variables)
        .partition("Question?")[2]
        .lstrip()
        for messages in ([QUESTION], [QUESTION, message])
    )
    if "command-r-plus" in name:  # A turn of instructions comes last, whatever is before it.
        return whole.partition("<|CHATBOT_TOKEN|>")[2].split("<|")[0]
    # What the two share may differ in whitespace, and ends with a whole word or tag.
    while (word := re.match(r"\s*(<[^<>]*>|\w+|\S)", prompt)) and re.match(
        rf"\s*{re.escape(word[1])}", whole
    ):
        prompt, whole = prompt[word.end() :], whole.lstrip()[len(word[1]) :]
    if "R1-Distill-Llama" in name:  # It closes the list after each call but the first.
        end = "<｜tool▁calls▁end｜>"
        whole = whole.replace(end + "<｜end▁of▁sentence｜>", "") + end * bool(calls)
    return (re.split(r"<\|end\|>", whole) if "Phi" in name else ENDS.split(whole))[0]


def read(turn, chunks):
    reply = Reply(turn)
    for chunk in chunks:
        reply.add(chunk)
    reply.add("", final=True)
    return reply.whole()


def parts(reply):
    calls = [(call.name, json.loads(call.arguments)) for call in reply.calls]
    return reply.reasoning, reply.text.strip(), calls


def allows(walk, text):
    walk.history.clear()
    walk.guide.forced()
    for token in walk.tokenizer.encode(text, special=True):
        if token not in walk.allowed().ids:
            return False
        walk.history.append(token)
    return not walk.tokenizer.end_tokens.isdisjoint(walk.allowed().ids.tolist())


def faults(name, *, control):
    source = sources()[name]
    tokenizer, chat = chat_of(source, control=control)
    template = plain_jinja(source)
    more = {"reasoning_effort": "high"} if "Hy3" in name else {}
    turn = chat.prepare([QUESTION], ChatOptions(tools=TOOLS, reasoning=True, **more))
    walk = Walk(tokenizer, frame=turn.frame)
    variables = {"enable_thinking": True, "thinking": True} | more
    for label, (thought, text, calls) in REPLIES.items():
        calls = calls if turn.syntax.parallel else calls[:1]
        if name in NO_CALLS and calls:
            continue
        if (
            calls
            and text
            and re.search("gpt-oss|llm-jp|R1-Distill|deepseek-r1|LFM2.5-VL|gemma-4|Nano-v2", name)
        ):
            text = ""  # These have no place for a text before a call.
        reply = written(name, template, variables, thought, text, calls)
        if turn.syntax.start == "reasoning" and THOUGHT not in reply:
            opener, closer = turn.syntax.reasoning
            if closer not in reply:  # The template drops what the model has to write.
                reply = closer + reply.removeprefix(opener)
        expected = thought * (THOUGHT in reply), text * (TEXT in reply), calls
        for chunks in [reply], reply:
            try:
                found = parts(read(turn, chunks))
            except ValueError as error:
                found = error
            if found != expected:
                yield f"{name}, {label}: {reply!r} is read as {found!r}"
                break
        if not allows(walk, reply):
            said = b"".join(tokenizer.piece(token, special=True) for token in walk.history)
            yield f"{name}, {label}: {reply!r} is refused after {said[-30:]!r}"


def test_what_each_template_writes_is_read_back_and_allowed():
    names = sorted(sources().keys() - NO_CHAT)
    assert len(names) > 70
    assert [fault for name in names for fault in faults(name, control=True)] == []


def test_the_same_holds_where_the_marks_are_plain_text():
    # LLM-jp's markers have spaces in them, and differ only after the first.
    names = sorted(sources().keys() - NO_CHAT - {"llm-jp-llm-jp-4.1-8b-thinking"})
    assert [fault for name in names for fault in faults(name, control=False)] == []


def test_only_the_listed_templates_write_no_calls():
    """And they get the format that their models know, or else the generic one."""
    found = {}
    for name in sources().keys() - NO_CHAT:
        variables = {"enable_thinking": True, "thinking": True}
        reply = written(name, plain_jinja(sources()[name]), variables, *REPLIES["one"])
        detected = chat_of(sources()[name])[1].detected()
        if "search" not in reply:
            found[name] = detected.name
        else:
            assert detected.native, name
    assert found == NO_CALLS
