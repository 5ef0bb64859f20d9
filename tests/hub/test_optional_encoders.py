"""An image encoder that was not asked for and cannot run leaves a model that takes text."""

import json
import shutil

import pytest

from llamaloom import Engine, Llama
from llamaloom.errors import LlamaloomError, LlamaloomWarning, UnsupportedError
from tests.cli import llamaloom
from tests.models import rewritten
from tests.pipeline import SAMPLED, numbered, results
from tests.server import serving
from tests.vision.encoding import picture

REPO = "owner/name"
TEXT_ONLY = "takes text only"
CAUSES = {
    "no plugin": "clip-ldp",
    "a key that is not applied": "clip.vision.window_size",
    "a missing tensor": "v.post_ln.weight is missing",
    "another model's": "is not the vision encoder of",
    "cut short": "mmproj.gguf",
}


@pytest.fixture
def files(seeing, tmp_path):
    """From a cause to the files of a repository whose encoder has it."""

    def make(cause):
        own, path = seeing("idefics3"), tmp_path / "mmproj.gguf"
        changes = {
            "no plugin": {"keys": {"clip.projector_type": "ldp"}},
            "a key that is not applied": {"keys": {"clip.vision.window_size": 4}},
            "a missing tensor": {"tensors": {"v.post_ln.weight": None}},
        }
        source = seeing("qwen3vl").mmproj if cause == "another model's" else own.mmproj
        encoder = rewritten(source, path, **changes.get(cause, {})).read_bytes()
        encoder = encoder[:2000] if cause == "cut short" else encoder
        return {"m-F32.gguf": own.path.read_bytes(), "mmproj.gguf": encoder}

    return make


def continuation(engine):
    return engine.generate("The fox", max_tokens=4, temperature=0).text


@pytest.mark.parametrize("cause", CAUSES)
def test_a_repository_runs_on_text_but_a_named_encoder_is_an_error(
    hub, files, seeing, cause, tmp_path
):
    hub.publish(REPO, files(cause))
    with Engine(seeing("idefics3").path) as plain:
        expected = continuation(plain)
    for _ in "downloaded", "cached":
        with pytest.warns(LlamaloomWarning, match=f"(?s){TEXT_ONLY}.*{CAUSES[cause]}"):
            engine = Engine(REPO)
        with engine:
            assert continuation(engine) == expected
            with pytest.raises(UnsupportedError, match="takes no images"):
                engine.chat("What is this?", images=[picture(32, 32)])
    (named := tmp_path / "mmproj.gguf").write_bytes(files(cause)["mmproj.gguf"])
    with pytest.raises(LlamaloomError, match=CAUSES[cause]):
        Engine(REPO, mmproj=named)
    with pytest.raises(LlamaloomError):
        Engine(REPO, image_max_tokens=64)


def test_an_encoder_that_runs_is_used_without_a_warning(hub, files, recwarn):
    hub.publish(REPO, files("none"))
    with Engine(REPO) as engine:
        assert engine.chat("What is this?", images=[picture(32, 32)], max_tokens=1).tokens
    assert not [one for one in recwarn if one.category is LlamaloomWarning]


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(
    ("changes", "cause"), [({"hidden_act": "relu"}, "relu"), ({"num_hidden_layers": 9}, "missing")]
)
def test_a_checkpoint_whose_encoder_does_not_convert(
    hub, seeing, tmp_path, published, changes, cause
):
    folder = shutil.copytree(seeing("idefics3").folder, tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))
    hub.publish(REPO, {path.name: path.read_bytes() for path in folder.iterdir()})
    with pytest.warns(LlamaloomWarning, match=f"{TEXT_ONLY}.*{cause}"):
        engine = Engine(REPO if published else folder)
    with engine:
        assert engine.generate("The", max_tokens=2, ignore_eos=True).tokens


@pytest.mark.parametrize("cause", ["no plugin", "cut short"])
def test_llama_toml_pipelines_and_run_go_on_too(hub, files, cause, tmp_path):
    hub.publish(REPO, files(cause))
    with pytest.warns(LlamaloomWarning, match=TEXT_ONLY):
        llama = Llama.from_pretrained(REPO, verbose=False)
    with llama:
        assert llama("The", max_tokens=2)["choices"]
    with pytest.warns(LlamaloomWarning, match=TEXT_ONLY):
        assert "said" in results(tmp_path, SAMPLED, numbered(1), REPO)[0]
    with pytest.warns(LlamaloomWarning, match=TEXT_ONLY):
        Engine.from_config(tmp_path / "job.toml").close()
    done = llamaloom("run", "-hf", REPO, "-p", "The", "-n", 2)
    assert done.returncode == 0 and done.stderr.count(TEXT_ONLY) == 1


def test_a_server_goes_on_too(hub, files, tmp_path):
    for name in "no plugin", "none":
        (folder := tmp_path / "models" / name.replace(" ", "-")).mkdir(parents=True)
        for file, content in files(name).items():
            (folder / file).write_bytes(content)
    hub.publish(REPO, files("no plugin"))
    with serving("-hf", REPO) as server:
        assert server.ok("/completion", prompt="The", n_predict=1)["tokens_predicted"] == 1
    assert TEXT_ONLY in server.log
    with serving("--models-dir", tmp_path / "models") as server:
        for name, sees in ("no-plugin", False), ("none", True):
            assert server.ok("/completion", model=name, prompt="The", n_predict=1)["model"] == name
            assert server.get(f"/props?model={name}").json()["modalities"]["vision"] is sees
    assert server.log.count(TEXT_ONLY) == 1


def test_no_mmproj_leaves_an_optional_encoder_out(seeing):
    own = seeing("idefics3")
    with (
        Engine(own.path, optional_mmproj=own.mmproj, mmproj_auto=False) as engine,
        pytest.raises(UnsupportedError, match="takes no images"),
    ):
        engine.chat("What is this?", images=[picture(32, 32)])
