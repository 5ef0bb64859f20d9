"""The keys that llama.cpp reads and writes."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from llamaloom.errors import ModelFileError
from llamaloom.modelfile import ModelFile
from llamaloom.nn.config import NAMESPACES
from llamaloom.plugins import installed_plugins
from llamaloom.runtime.loading import metadata_keys
from llamaloom.runtime.loading.model_loader import bind_model
from tests.architectures.families import CASES
from tests.llama_source import source_folder

PROJECTORS = {"MLP": "mlp", "IDEFICS3": "idefics3", "GEMMA3": "gemma3", "QWEN3VL": "qwen3vl-merger"}
PROJECTORS |= {"QWEN2VL": "qwen2vl-merger", "QWEN25VL": "qwen2.5vl-merger", "GLM4V": "glm4v"}
PROJECTORS |= {"GEMMA4V": "gemma4v", "GEMMA4UV": "gemma4uv", "PIXTRAL": "pixtral", "LFM2": "lfm2"}
PROJECTORS |= {"PADDLEOCR": "paddleocr", "HUNYUANVL": "hunyuanvl"}
OF_WAVTOKENIZER = ("features_length", "posnet.", "convnext.")
OF_ATTENTION = ("attention.", "rope.", "feed_forward_length")
TOKENIZER_KEYS_NOT_READ = {
    "add_sep_token": "the architecture says what separates a query from a document",
    "clean_spaces": "as in transformers, decoding gives a text's spaces back as they were",
    "dna_auto_tags": "it is for a tokenizer that has no plugin",
    "mask_token_id": "llama.cpp only reports it",
    "padding_token_id": "nothing is padded",
}


@pytest.fixture(scope="module")
def source():
    return source_folder()


def keys_read(source, text):
    """The keys that some of llama.cpp's source names, with `%s` for the architecture."""
    names = dict(re.findall(r'(LLM_KV_\w+), +"(.+?)"', (source / "src/llama-arch.cpp").read_text()))
    code = re.sub("//.*", "", text)
    return {names[name] for name in re.findall(r"LLM_KV_\w+", code) if name in names}


def model_source(source, architecture):
    """The file of src/models that has an architecture's class."""
    names, factory = ((source / f"src/llama-{n}.cpp").read_text() for n in ("arch", "model"))
    constant = re.search(rf'(LLM_ARCH_\w+), +"{architecture}"', names)[1]
    kind = re.search(rf"(?s)case {constant}:.*?new (llama_model_\w+)", factory)[1]
    texts = (path.read_text() for path in source.glob("src/models/*.cpp"))
    return next(text for text in texts if f"{kind}::build_arch_graph(const" in text)


def is_classified(key, config_type, neutral):
    known = metadata_keys.declared_keys(config_type) | metadata_keys.harmless_keys(config_type)
    return key in known or metadata_keys.find_test(neutral, key) is not None


@pytest.mark.parametrize("architecture", sorted({case.architecture for case in CASES.values()}))
def test_each_key_that_llama_cpp_reads_is_classified(source, architecture):
    """Any other key would refuse a file, whatever its value. So each needs a decision."""
    own = model_source(source, architecture)
    common = (source / "src/llama-model.cpp").read_text()
    if "load_swa_pattern" not in own:
        common = common.replace("LLM_KV_ATTENTION_SLIDING_WINDOW_PATTERN", "")
    read = keys_read(source, common + own)
    assert len(read) > 40
    others = {key for key in read if not key.startswith("%s.")}
    assert all(key.startswith(("general.", "tokenizer.", *NAMESPACES)) for key in others)
    config_type = installed_plugins().architectures.load(architecture).config_type
    unused = OF_WAVTOKENIZER + (OF_ATTENTION if architecture.startswith(("mamba", "rwkv")) else ())
    names = [key.removeprefix("%s.") for key in read - others]
    names = [key for key in names if not key.startswith(unused)]
    assert [
        key for key in names if not is_classified(key, config_type, metadata_keys.NEUTRAL)
    ] == []


@pytest.mark.parametrize("projector", PROJECTORS)
def test_each_key_that_llama_cpp_reads_of_an_encoder_is_classified(source, projector):
    header = (source / "tools/mtmd/mtmd-impl.h").read_text()
    names = dict(re.findall(r'#define (KEY_\w+) +"clip\.(?:%s\.|vision\.)?(.+?)"', header))
    text = (source / "tools/mtmd/mtmd-model.cpp").read_text().partition("void load_hparams")[2]
    common, _, cases = text.partition("switch (model.proj_type)")
    own = cases.partition(f"case PROJECTOR_TYPE_{projector}:")[2].partition("break;")[0]
    read = [names[name] for name in re.findall(r"\bKEY_\w+", common + own)]
    assert own and len(read) > 20
    config_type = (
        installed_plugins().architectures.load(f"clip-{PROJECTORS[projector]}").config_type
    )
    assert [
        k for k in read if not is_classified(k, config_type, metadata_keys.NEUTRAL_IN_ENCODERS)
    ] == []


def test_each_key_that_llama_cpp_reads_of_a_tokenizer_is_classified(source):
    read = keys_read(source, (source / "src/llama-vocab.cpp").read_text())
    names = {key.removeprefix("tokenizer.ggml.") for key in read if key.startswith("tokenizer.")}
    root = Path(__file__).parents[2]
    folders = "architectures", "core", "samplers", "tokenizers"
    paths = [path for folder in folders for path in root.glob(f"{folder}/src/**/*.py")]
    paths = [path for path in paths if "convert" not in path.relative_to(root).parts]
    ours = "".join(path.read_text(encoding="utf-8") for path in paths)
    unread = {name for name in names if f'{name.removesuffix("_token_id")}"' not in ours}
    assert len(names) > 30 and unread <= TOKENIZER_KEYS_NOT_READ.keys()


def test_the_keys_of_its_published_models_load(source):
    """Its vocabulary files have all the keys of models that converters of all ages wrote."""
    plugins, checked = installed_plugins(), 0
    for path in source.glob("models/ggml-vocab-*.gguf"):
        with ModelFile(path) as file:
            if file.metadata["general.architecture"] in plugins.architectures.names:
                file.tensors = {"other": SimpleNamespace(shape=())}  # Keys are checked first.
                with pytest.raises(ModelFileError, match=r"token_embd\.weight is missing"):
                    bind_model(file, plugins, {})
                checked += 1
    assert checked > 10
