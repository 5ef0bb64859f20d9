"""One run of a pipeline, from its input to its output."""

import contextlib
import hashlib
from collections.abc import Callable, Generator, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

from ..config.cluster import ClusterOptions
from ..config.records import InputOptions, OutputOptions
from ..convert.gguf.output import check_output
from ..errors import InputError
from ..system.progress import progress_bar
from ..system.terminal import escaped_bytes
from .checking import check_models
from .cluster import outcomes_on_ray
from .definition import Pipeline
from .flow import Flow, Outcome
from .identity import JobIdentity, identify
from .journal import Journal
from .outputs import Outputs, content_digest
from .records.reading import RecordSource, Tell
from .records.values import Row, as_json, encoded
from .records.writing import format_of, make_writer

Outcomes = Generator[tuple[Row, Outcome], None, None]
_STANDARD_OUTPUT = ("-", "/dev/stdout")
_EMPTY = hashlib.sha256().hexdigest()


@dataclass
class JobSummary:
    """The counts of a job's records, by outcome."""

    written: int = 0
    left_out: int = 0
    failed: int = 0
    cut: int = 0
    """How many of the written answers `max_tokens` cut off."""


def output_file(options: OutputOptions) -> Path | None:
    """None for a pipe or a device."""
    path = Path(options.path)
    streams = options.path in _STANDARD_OUTPUT or path.is_char_device() or path.is_fifo()
    return None if streams else path.resolve() if path.is_symlink() else path


@dataclass(frozen=True)
class PipelineJob:
    """One run of a pipeline over an input, which can resume from its journal."""

    pipeline: Pipeline
    input: InputOptions
    output: OutputOptions
    tell: Tell
    """For what is worth knowing."""
    report: Tell
    """For each record that fails."""
    restart: bool = False
    progress: bool = False
    cluster: ClusterOptions | None = None

    def check_output(self) -> None:
        pipeline, path, form = self.pipeline, output_file(self.output), format_of(self.output)
        if form == "lines" and not pipeline.columns:
            raise InputError("Lines of text hold the last step's result, and no step has one.")
        if path:
            for one in Outputs(path).paths:
                check_output(one, [Path(self.input.path), Path(pipeline.file.name)])
        elif self.restart:
            raise InputError("--restart has no effect without an output file.")

    def run(self) -> JobSummary:
        """All that can be found wrong early is, before any model is loaded."""
        self.check_output()
        pipeline, path = self.pipeline, output_file(self.output)
        whole = bool(path or self.cluster)
        with RecordSource(self.input, pipeline.fields, self.tell, whole=whole) as source:
            if source.count:
                pipeline.check_fields(source.fields, source.name)
            paths = {name: spec.find() for name, spec in pipeline.specs.items()}
            check_models(pipeline, paths)
            identity = identify(pipeline, paths) if whole else None
            if path and identity:
                with contextlib.closing(Journal(path)) as journal:
                    return self._to_file(source, identity, Outputs(path), journal)
            target = 1 if self.output.path in _STANDARD_OUTPUT else self.output.path
            with open(target, "wb", closefd=target != 1) as file, escaped_bytes(file) as stream:
                computed = self._computed(source, source.rows(), identity, 0)
                with contextlib.closing(computed):
                    return self._write(source, computed, stream, lambda _: None)

    def _to_file(
        self, source: RecordSource, identity: JobIdentity, outputs: Outputs, journal: Journal
    ) -> JobSummary:
        form, path = format_of(self.output), outputs.path
        changed = "" if self.restart else journal.changes(identity, source.digest)
        if not (self.restart or changed) and (summary := _finished(journal, outputs, form)):
            self.tell(f"{path} is up to date; --restart makes it again")
            journal.renew(identity)
            return summary
        if self.restart or not journal.resumable:
            written = outputs.digests() if self.restart else _written(journal, outputs)
            outputs.check_replaceable(written, begun=self.restart or journal.begun)
            journal.begin(identity, source.digest, replaceable=outputs.digests())
        outputs.share_permissions(journal.path)
        if changed and path.exists():
            self.tell(f"the {changed} changed, so {path} is made again")

        def outcomes() -> Outcomes:
            rows, known = source.rows(), 0
            for pair in journal.replay(rows, self.pipeline.columns):
                known += 1
                yield pair
            if known:
                self.tell(f"resuming after {known:,} of {source.count:,} records")
            with contextlib.closing(self._computed(source, rows, identity, known)) as computed:
                for row, outcome in computed:
                    journal.note(row, outcome)
                    yield row, outcome

        # The journal has all that counts, so each run writes both files from their start.
        with (
            outputs.unfinished(path) as file,
            outputs.unfinished(outputs.failures) as failed,
            contextlib.closing(outcomes()) as pairs,
        ):
            summary = self._write(source, pairs, file, failed.write)
            source.check_unchanged()
        output, failures = outputs.publish(journal.replaceable)
        files = {"format": form, "output": output, "failures": failures}
        journal.finish(files | {"records": asdict(summary)})
        journal.renew(identity)
        return summary

    def _computed(
        self, source: RecordSource, rows: Iterator[Row], identity: JobIdentity | None, known: int
    ) -> Outcomes:
        if source.count == known:
            return
        with contextlib.ExitStack() as stack:
            if self.cluster and identity:
                left = (source.count or 0) - known
                pairs = outcomes_on_ray(self.cluster, self.pipeline, identity, rows, left)
            else:
                flow = stack.enter_context(contextlib.closing(Flow(self.pipeline)))
                pairs = flow.outcomes(rows, live=source.count is None)
            stack.enter_context(contextlib.closing(pairs))
            advance = stack.enter_context(
                progress_bar("Records", source.count, "", shown=self.progress, done=known)
            )
            for pair in pairs:
                yield pair
                advance(1)

    def _write(
        self, source: RecordSource, pairs: Outcomes, file: BinaryIO, keep: Callable[[bytes], object]
    ) -> JobSummary:
        """`keep` gets a line for each record that failed."""
        summary, form = JobSummary(), format_of(self.output)
        with contextlib.closing(make_writer(form, file, source, self.pipeline.columns)) as writer:
            for row, (columns, error, cut) in pairs:
                if columns is not None:
                    try:
                        writer.write(row.values | columns)
                    except InputError as refusal:
                        error = str(refusal)
                if error is not None:
                    summary.failed += 1
                    self.report(f"{source.name}, {source.unit} {row.line}: {error}")
                    note = {"line": row.line, "error": error, "record": row.values}
                    keep(encoded(as_json(note) + "\n"))
                else:
                    summary.written += columns is not None
                    summary.left_out += columns is None
                    summary.cut += cut
                    file.flush()
            writer.finish()
        return summary


def _finished(journal: Journal, outputs: Outputs, form: str) -> JobSummary | None:
    """The summary of the job that has ended here, if its output is still as it was written."""
    done = journal.summary or {}
    if done.get("format") == form and outputs.path.exists():
        same = (content_digest(outputs.path) or _EMPTY) == (done.get("output") or _EMPTY)
        match done.get("records") if same else None:
            case {"written": int(written), "left_out": int(left), "failed": int(failed), **rest}:
                cut = rest.get("cut")
                return JobSummary(written, left, failed, cut if isinstance(cut, int) else 0)
    return None


def _written(journal: Journal, outputs: Outputs) -> list[str]:
    """The digests of the files that the journal's job wrote, or was to replace."""
    if (done := journal.summary) is None:
        return journal.replaceable
    failures = done["failures"] if "failures" in done else content_digest(outputs.failures)
    return [done.get("output") or _EMPTY, failures or _EMPTY]
