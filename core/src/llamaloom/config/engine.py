"""An engine's options: loading, speculative decoding, the vision encoder and the disk cache."""

import os
from collections.abc import Callable
from typing import Any, Literal

from pydantic import field_validator, model_validator

from .base import Options, option
from .options import MAX_CONTEXT, LoadOptions


class DraftOptions(Options):
    """The options of speculative decoding, by a draft model, n-gram lookup or a plugin."""

    draft_model: str | Callable[..., Any] | None = option(
        None,
        "-md --model-draft --draft-model --spec-draft-model -hfd -hfrd --hf-repo-draft "
        "--spec-draft-hf",
        "the draft model for speculative decoding: a small one with the same vocabulary",
        metavar="PATH|REPO",
    )
    drafters: list[str] = option(
        [],
        "--drafter",
        "a drafter plugin for speculative decoding; `llamaloom plugins` lists them",
        metavar="NAME[=ARGUMENT]",
    )
    draft_max: int = option(
        16,
        "--draft --draft-n --spec-draft-n-max --draft-max",
        "most draft tokens in a step; 0 turns speculative decoding off",
        ge=0,
        le=256,
    )
    lookup: bool | None = option(
        None,
        "--lookup",
        "draft tokens by n-gram lookup in the context; auto is on where results stay identical",
        off="--no-lookup",
    )
    mtp: bool | None = option(
        None,
        "--mtp",
        "draft tokens with the model's own MTP layer; auto is on where results stay identical",
        off="--no-mtp",
    )
    lookup_cache_static: str | None = option(
        None, "-lcs --lookup-cache-static", "an n-gram cache from lookup-create", metavar="PATH"
    )
    draft_gpu_layers: int | Literal["all", "auto"] | None = option(
        None,
        "-ngld --spec-draft-ngl --gpu-layers-draft --n-gpu-layers-draft --draft-n-gpu-layers",
        "-ngl of the draft model; by default all that fit, unless -ngl is 0",
        metavar="N|all|auto",
    )
    draft_device: str | None = option(
        None,
        "-devd --spec-draft-device --device-draft",
        "--device of the draft model",
        metavar="NAME,...",
    )
    draft_ctx: int = option(
        0, "-cd --ctx-size-draft", "-c of the draft model; 0 is the same", ge=0, le=MAX_CONTEXT
    )

    def named_drafters(self) -> list[tuple[str, str | None]]:
        """Each drafter that is asked for, with its argument. Ours have options of their own."""
        named: list[tuple[str, str | None]] = [("lookup", None)] if self.lookup else []
        if self.mtp:
            named.append(("mtp", None))
        if self.lookup_cache_static is not None:
            named.append(("lookup-cache", self.lookup_cache_static))
        if isinstance(self.draft_model, str):
            named.append(("model", self.draft_model))
        parts = (text.partition("=") for text in self.drafters)
        return named + [(name, argument if equals else None) for name, equals, argument in parts]

    @property
    def names_draft_head(self) -> bool:
        """Whether it asks for MTP or for a draft model, which may be a head."""
        return bool({"mtp", "model"} & dict(self.named_drafters()).keys())

    @property
    def places_draft_model(self) -> bool:
        return bool(self.draft_gpu_layers is not None or self.draft_device or self.draft_ctx)

    @model_validator(mode="after")
    def _need_a_draft_model(self) -> "DraftOptions":
        if self.places_draft_model and "model" not in dict(self.named_drafters()):
            raise ValueError("the options of a draft model have no effect without draft_model")
        return self


class VisionOptions(Options):
    """The options of the vision encoder (mmproj)."""

    mmproj: str | None = option(
        None, "-mm --mmproj", "the vision encoder: llama.cpp's mmproj file", metavar="PATH"
    )
    optional_mmproj: str | None = option(
        None,
        "--optional-mmproj",
        "the mmproj file that --mmproj-auto uses; if it cannot run, the model takes text only",
        metavar="PATH",
    )
    mmproj_auto: bool = option(
        True,
        "--mmproj-auto",
        "use the mmproj file of the model's repository or folder",
        off="--no-mmproj",
    )
    mmproj_offload: bool = option(
        True, "--mmproj-offload", "run the vision encoder on a GPU, if one is in use"
    )
    image_min_tokens: int = option(
        0,
        "--image-min-tokens",
        "fewest tokens for an image, where that varies; 0 is the model's",
        ge=0,
    )
    image_max_tokens: int = option(
        0,
        "--image-max-tokens",
        "most tokens for an image, where that varies; 0 is the model's",
        ge=0,
    )

    def encoder_path(self) -> str | None:
        """The mmproj file to load, if there is one."""
        automatic = self.optional_mmproj if self.mmproj_auto else None
        return automatic if self.mmproj is None else self.mmproj

    def needs_encoder(self) -> bool:
        """Whether an option asks for the vision encoder, so that it is an error to have none."""
        return bool(self.mmproj is not None or self.image_min_tokens or self.image_max_tokens)


class DiskCacheOptions(Options):
    """The options of the prefix cache's tier on disk."""

    cache_dir: str | None = option(
        None,
        "--cache-dir",
        "keep prompts' KV cache in this folder too, so that it outlasts the process",
        metavar="FOLDER",
        min_length=1,
    )
    cache_disk: int = option(
        16384, "--cache-disk", "MiB that the files in --cache-dir may take", gt=0
    )

    @field_validator("cache_dir")
    @classmethod
    def _anchor(cls, path: str | None) -> str | None:
        """A replica or a worker has another working directory."""
        if path and "\0" in path:
            raise ValueError("a path cannot have a NUL character")
        return path and os.path.abspath(os.path.expanduser(path))

    @model_validator(mode="after")
    def _need_a_folder(self) -> "DiskCacheOptions":
        if "cache_disk" in self.model_fields_set and self.cache_dir is None:
            raise ValueError("cache_disk has no effect without cache_dir")
        return self


class EngineOptions(DiskCacheOptions, VisionOptions, DraftOptions, LoadOptions):
    """All the options that an engine is loaded with."""

    @field_validator(
        "draft_model",
        "lookup_cache_static",
        "mmproj",
        "optional_mmproj",
        "cache_dir",
        mode="before",
    )
    @classmethod
    def _read_paths(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def asks_for_drafts(self) -> bool:
        return bool(self.draft_max and (self.named_drafters() or self.draft_model is not None))
