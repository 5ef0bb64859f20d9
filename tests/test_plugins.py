"""Third parties' plugins, as folders on the path that look like installed distributions."""

import json
import os
import re
import shutil
import textwrap

import pytest

from llamaloom_backend_cpu.backend import CpuBackend
from tests.cli import llamaloom
from tests.models import rewritten

HOOK = """
from llamaloom.hookspecs import Spec, hookimpl

@hookimpl
def llamaloom_{kind}s():
    return [Spec("{name}", "{target}")]
"""


@pytest.fixture
def site(tmp_path):
    class Site:
        env = os.environ | {"PYTHONPATH": str(tmp_path)}

        def install(self, source, kind=None, name=None, target="outsider:Thing"):
            hook = HOOK.format(kind=kind, name=name, target=target) if kind else ""
            (tmp_path / "outsider.py").write_text(textwrap.dedent(source) + hook)
            info = tmp_path / "outsider_dist-1.0.dist-info"
            info.mkdir()
            (info / "METADATA").write_text(
                "Metadata-Version: 2.1\nName: outsider-dist\nVersion: 1.0\n"
            )
            (info / "entry_points.txt").write_text("[llamaloom]\noutsider = outsider\n")

        def plugins(self):
            return llamaloom("plugins", env=self.env)

        def run(self, model, *flags):
            return llamaloom(
                "run", "-m", model, "-p", "fox", "-n", 4, "-s", 1, *flags, env=self.env
            )

    return Site()


def test_the_default_set_is_listed_with_its_device():
    done = llamaloom("plugins")
    assert done.returncode == 0
    for name in ("cpu", "llama", "qwen3", "gpt2", "top_k", "penalties"):
        assert re.search(rf"^  {name} +ok +llamaloom-", done.stdout, re.MULTILINE)
    assert "ggml-cpu-" in done.stdout


def test_an_outside_architecture_runs_with_no_edit_to_ours(site, tiny_file, tmp_path):
    site.install("", "architecture", "zebra", "llamaloom_architectures.llama:Model")
    sizes = {"context_length": 64, "embedding_length": 64, "block_count": 2}
    sizes |= {"feed_forward_length": 96, "attention.layer_norm_rms_epsilon": 1e-6}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.key_length": 32}
    keys = {"general.architecture": "zebra"} | {f"zebra.{k}": v for k, v in sizes.items()}
    done = site.run(rewritten(tiny_file, tmp_path / "zebra.gguf", keys=keys))
    assert "zebra on CPU" in done.stderr
    assert done.stdout == site.run(tiny_file).stdout


def test_an_outside_sampler_gets_its_own_flag(site, tiny_file):
    source = """
        from llamaloom.hookspecs import Sampler

        class Thing(Sampler):
            order = -1
            always_say: str = ""

            def start(self, context):
                [token] = context.tokenizer.encode(self.always_say)
                return lambda candidates: candidates.take(slice(token, token + 1), ranked=True)
    """
    site.install(source, "sampler", "parrot")
    assert site.run(tiny_file, "--always-say", "z").stdout == "zzzz\n"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import a_missing_library", "ModuleNotFoundError: No module named 'a_missing_library'"),
        ("raise SystemExit('no licence')", "no licence"),
        (HOOK.format(kind="bakend", name="x", target="y"), "unknown hook 'llamaloom_bakends'"),
        (
            HOOK.format(kind="backend", name="x", target="y").replace("Spec(", "("),
            "not a named Spec",
        ),
    ],
)
def test_a_broken_plugin_is_shown_and_stops_no_other(site, tiny_file, source, reason):
    site.install(source)
    done = site.plugins()
    assert done.returncode == 1
    assert re.search(f"'outsider' of outsider-dist is broken: .*{reason}", done.stdout)
    assert site.run(tiny_file).returncode == 0


def test_an_architecture_that_does_not_import_is_broken_and_not_absent(site, tiny_file):
    site.install("", "architecture", "zebra", "a_missing_library:Model")
    done = site.run(tiny_file, "--override-kv", "general.architecture=str:zebra")
    assert "The architecture 'zebra' of outsider-dist is broken: ModuleNotFound" in done.stderr
    assert re.search("zebra +broken", site.plugins().stdout)


def test_a_duplicate_names_both_distributions(site, tiny_file):
    site.install("", "architecture", "llama")
    message = site.run(tiny_file).stderr
    assert "provided more than once" in message
    assert "outsider-dist" in message
    assert "llamaloom-architectures" in message
    assert re.search("llama +duplicate", site.plugins().stdout)


def test_a_backend_for_another_ggml_is_never_loaded(site, tiny_file, tmp_path):
    native = shutil.copytree(CpuBackend.native, tmp_path / "native")
    manifest = json.loads((native / "build.json").read_text())
    (native / "build.json").write_text(json.dumps(manifest | {"ggml": "f" * 64}))
    source = """
        import pathlib
        from llamaloom.hookspecs import Backend

        class Thing(Backend):
            native = pathlib.Path(__file__).with_name("native")
    """
    site.install(source, "backend", "alien")
    assert re.search("alien +other ggml .*ggml source ffffffffffff", site.plugins().stdout)
    done = site.run(tiny_file)
    assert done.returncode == 0
    assert re.search("warning: .*ggml source ffffffffffff", done.stderr)


def test_a_backend_without_its_driver_says_why_and_leaves_the_cpu_working(site, tiny_file):
    source = """
        from llamaloom.errors import PluginError
        from llamaloom.hookspecs import Backend

        class Thing(Backend):
            has_gpus = True

            def __init__(self):
                raise PluginError("No driver is installed.")
    """
    site.install(source, "backend", "card")
    assert re.search("card +cannot run .*No driver is installed", site.plugins().stdout)
    done = site.run(tiny_file, "-ngl", 99)
    assert done.returncode == 0
    assert re.search("No driver is installed.*\n.*would need a GPU.*using CPU", done.stderr)
    assert "warning" not in site.run(tiny_file, "-ngl", 0).stderr
    done = site.run(tiny_file, "--device", "CARD0")
    assert done.returncode == 1
    assert re.search("no device 'CARD0'.*No driver is installed", done.stderr)


def test_a_plugin_for_a_later_contract_is_refused_by_name(site):
    site.install("LLAMALOOM_CONTRACT = 99", "sampler", "zebra")
    done = site.plugins()
    assert re.search("outsider.*version 99 of the plugin contract", done.stdout + done.stderr)


def test_an_outside_step_has_its_keys_checked_by_its_own_model(site, tmp_path):
    source = """
        from llamaloom.hookspecs import Step
        from llamaloom.hookspecs.templates import Template

        class Thing(Step):
            text: Template
            times: int = 1

            async def run(self, record, model):
                return {self.name: self.text.render(record) * (self.times // len(record["text"]))}
    """
    site.install(source, "step", "repeat")
    table = "[[steps]]\nname = 'a'\nuses = 'repeat'\ntext = '{{ text }}'\n"

    def run(more):
        (tmp_path / "job.toml").write_text(table + more)
        records = b'{"text": ""}\n{"text": "x"}'
        return llamaloom("pipeline", tmp_path / "job.toml", stdin=records, env=site.env)

    assert "times is 'many'" in run("times = 'many'").stderr
    done = run("times = 3")
    assert json.loads(done.stdout) == {"text": "x", "a": "xxx"}
    assert done.returncode == 3 and "line 1: a: ZeroDivisionError" in done.stderr


def test_a_pin_chooses_between_rivals(site, tiny_file):
    site.install("", "architecture", "llama", "llamaloom_architectures.llama:Model")
    assert site.run(tiny_file, "--plugin", "Outsider_Dist==1.*").returncode == 0
    assert "1.0 is installed" in site.run(tiny_file, "--plugin", "outsider-dist>1").stderr
