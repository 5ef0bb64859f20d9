import random
import struct

import gguf
import numpy as np
import pytest

from llamaloom.errors import InputError, LlamaloomError, ModelFileError
from llamaloom.ggml.types import TYPES
from llamaloom.modelfile import ModelFile
from tests.models import TYPES_OF_GGUF, finish, loaded, rewritten, run

VALUES = {
    "uint8": 200,
    "int8": -100,
    "uint16": 60000,
    "int16": -30000,
    "uint32": 2**32 - 1,
    "int32": -(2**31),
    "uint64": 2**64 - 1,
    "int64": -(2**63),
    "float32": 1.5,
    "float64": 0.1,
    "bool": True,
    "string": "naïve ☃",
    "array": [["a", ""], ["b"]],
}


def test_every_value_type_reads_as_written(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "x")
    for name, value in VALUES.items():
        getattr(writer, f"add_{name}")(name, value)
    writer.add_array("numbers", [1, -2, 3])
    finish(writer)
    with ModelFile(tmp_path / "m.gguf") as file:
        assert {name: file.metadata[name] for name in VALUES} == VALUES
        assert file.metadata["numbers"].tolist() == [1, -2, 3]


def test_every_tensor_type_reads_as_the_gguf_package_reads_it(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "x")
    noise = np.random.default_rng(0)
    # The gguf package has an outdated size for Q8_1, which no model file holds.
    kinds = [kind for kind in TYPES_OF_GGUF if kind.name != "Q8_1"]
    for kind in kinds:
        data = noise.integers(256, size=(2, 3, kind.nbytes((256,))), dtype=np.uint8)
        writer.add_tensor(kind.name, data, raw_dtype=gguf.GGMLQuantizationType(kind.id))
    finish(writer)
    with ModelFile(tmp_path / "m.gguf") as file:
        assert len(file.tensors) == len(kinds) > 30
        for expected in gguf.GGUFReader(tmp_path / "m.gguf").tensors:
            tensor = file.tensors[expected.name]
            assert (tensor.type.name, tensor.shape) == (expected.tensor_type.name, (2, 3, 256))
            assert file.read(tensor).tobytes() == expected.data.tobytes()


def with_version(data, version):
    return data[:4] + version + data[8:]


def with_tensor_field(data, offset, value):
    """`offset` counts from the type of the tensor output_norm.weight, which has one dimension."""
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 12 + offset
    return data[:at] + value + data[at + len(value) :]


def test_version_2_reads_like_version_3(tiny_file, tmp_path):
    (tmp_path / "m.gguf").write_bytes(with_version(tiny_file.read_bytes(), struct.pack("<I", 2)))
    with ModelFile(tmp_path / "m.gguf") as old, ModelFile(tiny_file) as new:
        assert old.metadata.keys() == new.metadata.keys()
        assert [t.offset for t in old.tensors.values()] == [t.offset for t in new.tensors.values()]


DAMAGE = {
    "is empty": lambda data: b"",
    "truncated to 2 bytes": lambda data: data[:2],
    "header goes on past the end": lambda data: data[:3000],
    "is truncated: it has": lambda data: data[:-100],
    "web page": lambda data: b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>",
    "git lfs pull": lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "safetensors": lambda data: struct.pack("<Q", 8) + b'{"a":{}}',
    "GGML format": lambda data: b"tjgg" + data[4:],
    "it starts with b'PK": lambda data: b"PK\3\4" + data,
    "version 1": lambda data: with_version(data, struct.pack("<I", 1)),
    "big-endian": lambda data: with_version(data, struct.pack(">I", 3)),
    "truncated or damaged": lambda data: data[:8] + struct.pack("<Q", 2**60) + data[16:],
    **{
        f"{name}, which is newer": lambda data, n=n: with_tensor_field(
            data, 0, struct.pack("<I", n)
        )
        for n, name in {42: "Q2_0", 43: "F8_E4M3"}.items()
        if n not in TYPES
    },
    "Q4_0_8_8, which ggml has retired": lambda data: with_tensor_field(
        data, 0, struct.pack("<I", 33)
    ),
    "cannot have the shape": lambda data: with_tensor_field(data, 0, struct.pack("<I", 12)),
    "overlap": lambda data: with_tensor_field(data, 4, struct.pack("<Q", 32)),
    "not aligned": lambda data: with_tensor_field(data, 4, struct.pack("<Q", 3)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_file_is_named_with_its_fault(tiny_file, tmp_path, message):
    path = tmp_path / "bad.gguf"
    path.write_bytes(DAMAGE[message](tiny_file.read_bytes()))
    with pytest.raises(LlamaloomError) as raised:
        ModelFile(path)
    assert str(path) in str(raised.value)
    assert message in str(raised.value).replace(str(path), "")


def test_a_missing_file_is_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nothing\.gguf does not exist"):
        ModelFile(tmp_path / "nothing.gguf")


def test_shards_that_are_missing_renamed_or_swapped_are_named(tiny_file, tmp_path):
    rewritten(tiny_file, tmp_path / "m.gguf", shard_tensors=8)
    first, second, third = sorted(tmp_path.iterdir())
    renamed = second.rename(tmp_path / "other.gguf")
    with pytest.raises(
        FileNotFoundError, match=r"cannot be found beside it: m-00002-of-00003\.gguf"
    ):
        ModelFile(first)
    with pytest.raises(ModelFileError, match="one of 3 shards"):
        ModelFile(renamed)
    third.rename(second)
    renamed.rename(third)
    with pytest.raises(ModelFileError, match="it is not shard 2"):
        ModelFile(first)


def test_an_override_must_have_the_type_of_its_key(tiny_file):
    with ModelFile(tiny_file, overrides={"llama.rope.freq_base": 5, "new": "x"}) as file:
        assert (file.metadata["llama.rope.freq_base"], file.metadata["new"]) == (5.0, "x")
    with pytest.raises(InputError, match=r"llama\.block_count .* str 'two'.* int"):
        ModelFile(tiny_file, overrides={"llama.block_count": "two"})


def test_a_damaged_header_is_refused_or_runs(tiny_file, tmp_path):
    """Any other exception fails this test, and an abort ends the whole run."""
    data, choose, path = tiny_file.read_bytes(), random.Random(0), tmp_path / "m.gguf"
    with ModelFile(tiny_file) as file:
        header = min(tensor.offset for tensor in file.tensors.values())
    # The settings come before the vocabulary, and the tensor list after it.
    places = [*range(1200), *range(header - 1500, header)]
    refused = 0
    for _ in range(400):
        damaged = bytearray(data)
        damaged[choose.choice(places)] = choose.choice([0, 1, 2, 8, 9, 127, 255])
        path.write_bytes(damaged)
        try:
            with loaded(path, n_ctx=64) as model:
                assert run(model, [1, 2, 3]).shape == (3, 320)
        except LlamaloomError:
            refused += 1
    assert 100 < refused < 400


@pytest.mark.parametrize("alphabet", ["aé🦙 ", "a\0"])
def test_arrays_of_any_strings_read_as_written(tmp_path, alphabet):
    choose = random.Random(0)
    strings = [
        "".join(choose.choices(alphabet, k=choose.choice([0, 1, 9, 300]))) for _ in range(500)
    ]
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "x")
    writer.add_array("strings", strings)
    finish(writer)
    with ModelFile(tmp_path / "m.gguf") as file:
        assert file.metadata["strings"] == strings
