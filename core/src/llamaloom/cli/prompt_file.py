"""`--prompt-cache`: one state file that a run starts from and updates."""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

from ..engine.model import LoadedModel
from ..engine.multimodal.image_spans import with_image_tokens
from ..engine.requests.generation_params import Prompt
from ..engine.requests.state_transfer import load_state, save_state
from ..engine.state.format import State
from ..errors import InputError, StateError
from . import say


@dataclass
class PromptFile:
    """The prompt cache file of a run."""

    path: Path
    with_answers: bool
    read_only: bool
    tokens: list[int] = field(default_factory=list)

    @classmethod
    def from_flags(cls, arguments: argparse.Namespace) -> "PromptFile | None":
        with_answers, read_only = arguments.prompt_cache_all, arguments.prompt_cache_ro
        if with_answers and read_only:
            raise InputError("--prompt-cache-all writes, and --prompt-cache-ro does not. Give one.")
        if arguments.prompt_cache is None:
            if with_answers or read_only:
                raise InputError("Name the prompt cache's file with --prompt-cache.")
            return None
        path = Path(arguments.prompt_cache)
        if not read_only and not path.parent.is_dir():
            raise StateError(f"{path} cannot be written: its folder does not exist. Make it first.")
        return cls(path, with_answers, read_only)

    def load(self, model: LoadedModel) -> None:
        """A file that is not this model's state is an error, and so is never overwritten."""
        if self.path.is_dir() or (self.path.exists() and self.path.stat().st_size):
            self.tokens = load_state(model, State.load(self.path)).tokens
            say(f"loaded {len(self.tokens)} tokens from {self.path}")
        elif self.read_only:
            say(f"{self.path} holds no state, and --prompt-cache-ro makes none")

    def update(self, model: LoadedModel, prompt: Prompt, whole: list[int]) -> None:
        asked = with_image_tokens(prompt.tokens, prompt.image_spans)
        shifted = whole[: len(asked)] != asked
        tokens = whole if self.with_answers or shifted else asked
        if not self.read_only and tokens != self.tokens:
            save_state(model, tokens, prompt.image_spans).save(self.path)
            self.tokens = tokens
