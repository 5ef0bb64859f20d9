"""Answer a prompt, or chat. The prompt follows the model or is piped in; with none, a chat starts.

A flag overrides its LLAMA_ARG_* variable, and that overrides the file of --config.
"""

import argparse
import contextlib
import io
import os
import sys
import time
from pathlib import Path

from ..api.input_processor import InputProcessor
from ..api.model_spec import ModelSpec, model_spec_of, sampling_models, with_environment
from ..config import command_line
from ..config.chat import TemplateOptions
from ..config.engine import EngineOptions
from ..config.file import read_config
from ..config.options import GenerationOptions
from ..engine.decoding.sampler_chain import sampler_types
from ..engine.model import LoadedModel
from ..errors import ChatTemplateError, InputError, ModelFileError
from ..plugins import installed_plugins
from ..system.text import read_text, read_text_or_pipe
from . import flags, llama_flags, prompts, say
from .dialogue import Dialogue, image_url
from .prompt_file import PromptFile
from .tokenize import unescape

_INTERRUPTED = 130
_CHAT_HELP = (
    "Ctrl-C stops an answer, /image PATH attaches an image, /clear forgets the conversation, "
    "/exit or Ctrl-D quits."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_flags(parser, required=False)
    add = parser.add_argument
    add("words", nargs="*", metavar="MODEL [PROMPT]", help=flags.MODEL_HELP)
    add("--config", metavar="PATH", help="a TOML file of models, of which -m may name one")
    add("-p", "--prompt", metavar="TEXT", help="the prompt; piped text is put after it")
    add("-f", "--file", metavar="PATH", help="read the prompt from a file; - is standard input")
    add(
        "--image",
        action="append",
        default=[],
        metavar="PATH|URL",
        help="an image for the prompt (may be repeated)",
    )
    system = parser.add_mutually_exclusive_group().add_argument
    system("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    system("-sysf", "--system-prompt-file", metavar="PATH", help="the same from a file")
    switch = argparse.BooleanOptionalAction
    add("-e", "--escape", action=switch, help=r"read \n, \t and \x41 in -p, -f and -sys")
    add("--display-prompt", action=switch, help="print the prompt before the answer")
    add(
        "--show-timings",
        "--perf",
        action=switch,
        help="after each answer; in a chat on a terminal, off by default",
    )
    add("--simple-io", action="store_true", help="chat in plain lines, as in a pipe")
    add("--log-disable", action="store_true", help="print no loading time and no timings")
    add("--vocab-only", action="store_true", help="check the file and its vocabulary, and end")
    own = parser.add_mutually_exclusive_group().add_argument
    own("--chat-template", metavar="NAME", help="a format's name or Jinja, in place of the model's")
    own("--chat-template-file", metavar="PATH", help="the same from a file")
    add(
        *("-no-cnv", "--no-conversation"),
        action="store_true",
        help="continue the prompt as it stands, with no chat template",
    )
    add("--prompt-cache", metavar="PATH", help="a file that keeps the prompt's state between runs")
    add("--prompt-cache-all", action="store_true", help="keep the answers in it too")
    add("--prompt-cache-ro", action="store_true", help="use that file, but do not change it")
    turns = parser.add_mutually_exclusive_group()
    turns.add_argument(
        *("-i", "-cnv", "--interactive", "--conversation"),
        action="store_true",
        help="go on chatting after the prompt; in a pipe, each line is a message",
    )
    add("-mli", "--multiline-input", action="store_true", help="a message ends with a backslash")
    turns.add_argument("-st", "--single-turn", action="store_true", help="end after one answer")
    command_line.add_options(parser, "generating", [GenerationOptions])
    command_line.add_options(parser, "chatting", [TemplateOptions])
    command_line.add_options(parser, "sampling", sampler_types(installed_plugins()))
    command_line.add_options(parser, "loading", [EngineOptions], skip=("n_parallel", "max_queue"))
    flags.add_hub_flags(parser)
    llama_flags.tolerate(parser, "-np= --parallel=", "one request runs at a time")
    advice = {
        "Give the opening text with -sys, and chat with -i": "-if --interactive-first",
        "Frame the turns with --chat-template": "--in-prefix= --in-suffix= --in-prefix-bos",
    }
    llama_flags.refuse(parser, advice)
    llama_flags.add_flags(parser)


def execute(arguments: argparse.Namespace) -> int:
    flags.take_model_and_prompt(arguments)
    spec = _model_spec(arguments)
    saved = PromptFile.from_flags(arguments)
    if arguments.system_prompt_file is not None:
        arguments.system_prompt = read_text(arguments.system_prompt_file)
    given = [arguments.prompt, arguments.file and read_text_or_pipe(arguments.file)]
    if arguments.escape:
        *given, arguments.system_prompt = map(_unescaped, (*given, arguments.system_prompt))
    no_prompt = given == [None, None]
    chat = arguments.interactive or (no_prompt and prompts.at_terminal())

    named = (one for text in arguments.image for one in _split(text))
    images = list(map(image_url, named))

    path, load = spec.fetch()
    if arguments.vocab_only:
        return _check(path, load)
    started = time.perf_counter()
    with contextlib.closing(LoadedModel(path, load)) as model:
        plan = model.runner.plan
        if not arguments.log_disable:
            say(
                f"loaded {path.name} in {time.perf_counter() - started:.2f} s: "
                f"{plan.model.architecture} on {plan.where()}, {plan.threads.decode} threads, "
                f"context {plan.context}"
            )
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="replace")
        model.require("logits")
        if saved:
            saved.load(model)
        inputs = InputProcessor(model, spec.defaults)
        if templated := _uses_template(model, spec, arguments, chat=chat):
            inputs.chat  # noqa: B018  (A bad template is reported before any input is read.)
        dialogue = Dialogue(inputs, arguments.system_prompt, saved, chat=templated)
        dialogue.images += images
        dialogue.truncates = prompts.at_terminal()
        styled = chat and _can_style() and not arguments.simple_io
        timed = not styled if arguments.show_timings is None else arguments.show_timings
        dialogue.timed = timed and not arguments.log_disable
        if not chat and arguments.file != "-":
            given.append(read_text_or_pipe("-") if no_prompt else prompts.text_beside_prompt())
        prompt = "\n\n".join(filter(None, given))
        if not prompt and not chat:
            if saved and saved.tokens:
                return 0 if dialogue.resume(saved.tokens) else _INTERRUPTED
            raise InputError(
                "The prompt is empty. Give one with -p, -f or a pipe, or chat with -i."
            )
        if prompt and arguments.display_prompt:
            print(prompt, end="\n" if templated else "", flush=True)
        once, multiline = arguments.single_turn, arguments.multiline_input
        if styled:
            from . import terminal_chat

            terminal_chat.chat(dialogue, prompt, once=once, multiline=multiline)
            return 0
        finished = dialogue.answer(prompt) if prompt else True
        if chat:
            _plain_chat(dialogue, once=once, multiline=multiline)
    return 0 if finished or chat else _INTERRUPTED


def _model_spec(arguments: argparse.Namespace) -> ModelSpec:
    given = command_line.given_options(arguments, [EngineOptions, TemplateOptions])
    for name in "chat_template", "chat_template_file":
        given |= {} if (value := getattr(arguments, name)) is None else {name: value}
    options, sampling = with_environment(
        given | {"n_parallel": 1}, command_line.given_options(arguments, sampling_models())
    )
    if arguments.config is None:
        if not (arguments.model or arguments.hf_repo):
            for name in "model", "hf_repo", "hf_file":
                value = getattr(arguments, name) or os.environ.get(f"LLAMA_ARG_{name.upper()}")
                setattr(arguments, name, value or None)
        return flags.lone_model_spec(arguments, options, sampling)
    flags.refuse_hub_flags(arguments)
    if arguments.hf_repo:
        raise InputError("-hf and --config both name a model. With --config, choose one with -m.")
    file = read_config(arguments.config)
    return model_spec_of(file, arguments.model, options, sampling, progress=True)


def _check(path: Path, load: EngineOptions) -> int:
    count = LoadedModel(path, load, vocab_only=True).vocab_size
    if load.check_tensors:
        from ..tools.commands.inspect import inspect

        if damage := inspect(path, check_tensors=True, progress=True).damage:
            raise ModelFileError(
                f"{path} is damaged in {len(damage)} tensors, as in {min(damage)}."
            )
    checked = ", and every tensor is sound" if load.check_tensors else ""
    say(f"{path.name} has {count:,} tokens{checked}")
    return 0


def _unescaped(text: str | None) -> str | None:
    return text and unescape(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")


def _split(text: str) -> list[str]:
    """llama.cpp takes several paths with commas between them."""
    return [text] if os.path.exists(text) or ":" in text[2:] else text.split(",")


def _uses_template(
    model: LoadedModel, spec: ModelSpec, arguments: argparse.Namespace, *, chat: bool
) -> bool:
    asked = arguments.chat_template_file or arguments.chat_template is not None
    asked = asked or command_line.given_options(arguments, [TemplateOptions])
    needed = chat or asked or arguments.system_prompt is not None
    if arguments.no_conversation and needed:
        raise InputError(
            "-no-cnv continues one prompt as it stands: give it -p, -f or a pipe, and leave "
            "out -i, -sys and the flags of templates."
        )
    return not arguments.no_conversation and bool(needed or spec.has_template(model.file))


def _can_style() -> bool:
    return prompts.at_terminal() and sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def _read_message(cue: str, multiline: bool) -> str:
    lines = [input(cue)]
    if multiline and lines[0].split()[:1] not in (["/exit"], ["/clear"], ["/image"]):
        with contextlib.suppress(EOFError):
            while not lines[-1].endswith("\\"):
                lines.append(input())
        lines[-1] = lines[-1].removesuffix("\\")
    return "\n".join(lines).strip()


def _plain_chat(dialogue: Dialogue, *, once: bool, multiline: bool) -> None:
    terminal = prompts.at_terminal()
    if terminal:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing and history.)
        say(_CHAT_HELP)
    while True:
        try:
            line = _read_message("\n> " if terminal and sys.stdout.isatty() else "", multiline)
            if line == "/exit":
                return
            if line == "/clear":
                dialogue.clear()
            elif line.split()[:1] == ["/image"]:
                dialogue.attach_image(line.removeprefix("/image").strip(" '\""))
            elif line:
                dialogue.answer(line)
                if once:
                    return
        except EOFError:
            return
        except KeyboardInterrupt:
            if not terminal:
                raise
            print(file=sys.stderr)
            say(_CHAT_HELP)
        except (InputError, ChatTemplateError, UnicodeDecodeError) as error:
            if not terminal and not isinstance(error, UnicodeDecodeError):
                raise
            say(f"error: {error} The message was left out; /clear starts again.")
