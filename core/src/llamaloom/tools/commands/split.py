"""`split`, `merge` and `edit_metadata`, which leave every weight as it is."""

import re
from collections.abc import Mapping, Sequence

from pydantic import NonNegativeInt

from ...config.validation import PathName, byte_count, checked
from ...convert.gguf.metadata import Value, changed_metadata, open_model, read_metadata
from ...convert.gguf.output import within
from ...convert.gguf.tensors import OutputTensor, TensorSource
from ...convert.gguf.writer import Destination, Written, make_shards, shard_counts, write_gguf
from ...errors import InputError
from ...modelfile import ModelFile

_USUAL_TENSORS = 128


@checked
def split(
    model: PathName,
    output: PathName,
    *,
    split_max_tensors: NonNegativeInt = 0,
    split_max_size: NonNegativeInt | str = 0,
    no_tensor_first_split: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> Written:
    """Write OUTPUT-00001-of-0000N.gguf and the rest, by default with 128 tensors each."""
    max_bytes = byte_count(split_max_size)
    with open_model(model) as file:
        counts = shard_counts(
            [tensor.nbytes for tensor in file.tensors.values()],
            max_tensors=split_max_tensors or (0 if max_bytes else _USUAL_TENSORS),
            max_bytes=max_bytes,
            bare_first=no_tensor_first_split,
        )
        shards = make_shards(read_metadata(file), _copies(file), counts)
        return write_gguf(_to(output, file, progress, dry_run), shards, label="Splitting")


@checked
def merge(
    model: PathName,
    output: PathName,
    *,
    delete_splits: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> Written:
    """Join the shards, of which `model` is any one. They are deleted only once that has worked."""
    with open_model(model) as file:
        if "split.count" not in file.metadata:
            raise InputError(f"{file.path} is not a shard, so there is nothing to merge.")
        shards = make_shards(read_metadata(file), _copies(file))
        written = write_gguf(_to(output, file, progress, dry_run), shards, label="Merging")
    for shard in file.files if delete_splits and not dry_run else ():
        try:
            shard.unlink()
        except OSError as error:
            raise InputError(
                f"{output} is whole, but {shard} cannot be deleted: {error.strerror}."
            ) from None
    return written


@checked
def edit_metadata(
    model: PathName,
    output: PathName,
    values: Mapping[str, Value] | None = None,
    *,
    remove: Sequence[str] = (),
    progress: bool = False,
) -> Written:
    """Write a copy in one file, with these keys set and those removed."""
    with open_model(model) as file:
        metadata = changed_metadata(read_metadata(file), values or {}, remove)
        shards = make_shards(metadata, _copies(file))
        return write_gguf(_to(output, file, progress, False), shards, label="Copying")


def _copies(file: ModelFile) -> list[OutputTensor]:
    return [
        OutputTensor(TensorSource.in_file(file, tensor), tensor.type, checked=False)
        for tensor in file.tensors.values()
    ]


def _to(output: PathName, file: ModelFile, progress: bool, dry_run: bool) -> Destination:
    path = within(output, re.sub(r"-\d{5}-of-\d{5}(?=\.gguf$)", "", file.path.name))
    return Destination(path, list(file.files), progress=progress, dry_run=dry_run)
