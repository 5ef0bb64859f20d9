import json
import textwrap

from llamaloom.config.file import read_config
from llamaloom.config.records import InputOptions, OutputOptions
from llamaloom.pipeline.definition import Definition, Pipeline
from llamaloom.pipeline.job import PipelineJob

SAMPLED = """
[[steps]]
name = "said"
uses = "complete"
prompt = "The {{ text }}"
sampling = { temperature = 1, seed = 7, max_tokens = 6, ignore_eos = true }
"""
KEEP = "[[steps]]\nuses = 'filter'\nwhere = 'text is defined'"


def write_pipeline(folder, steps, model=None, options="", name="job.toml"):
    table = f"[models.m]\nsource = '{model}'\n{options}\n" if model else ""
    (folder / name).write_text(table + textwrap.dedent(steps))
    return folder / name


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    with path.open(encoding="utf-8") as file:
        return list(map(json.loads, file))


def numbered(count):
    return [{"id": n, "text": f"fox number {n}" + " and" * (n % 7)} for n in range(count)]


def run(pipeline, source, output, *, said=None, restart=False, **reading):
    """In this process. `said` collects the messages."""
    tell = ([] if said is None else said).append
    checked = Pipeline(Definition(read_config(pipeline), {}, {}))
    paths = list(map(str, source if isinstance(source, list) else [source]))
    options = InputOptions(path=paths, **reading), OutputOptions(path=str(output))
    return PipelineJob(checked, *options, tell, tell, restart=restart).run()


def results(folder, steps, records, model=None, options="", said=None):
    source = write_jsonl(folder / "in.jsonl", records)
    run(write_pipeline(folder, steps, model, options), source, folder / "out.jsonl", said=said)
    return read_jsonl(folder / "out.jsonl")
