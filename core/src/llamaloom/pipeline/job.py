"""One run of a pipeline, from its input to its output."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from ..config.cluster import ClusterOptions
from ..config.records import InputOptions, OutputOptions
from ..convert.gguf.output import check_output
from ..errors import InputError
from ..system.progress import progress_bar
from ..system.terminal import escaped_bytes
from .answers import AnswerCache, answers_of, remove_answers
from .checking import check_models
from .cluster import outcomes_on_ray
from .definition import Pipeline
from .flow import Flow, Outcome
from .identity import JobIdentity, identify
from .journal import Journal, journal_of
from .outputs import Outputs, content_digest, trial_of
from .records.inputs import RecordSource
from .records.values import Row, Tell, as_json, encoded
from .records.writing import format_of, make_writer
from .step_model import Recall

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
    reused: int = field(default=0, compare=False)
    """How many answers of models came from earlier runs."""
    failures: Path | None = field(default=None, compare=False)
    """The file of the records that failed."""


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
        if self.input.image_folder and not pipeline.takes_images:
            raise InputError("image_folder has no effect, because no step has images.")
        if path:
            for one in Outputs(path).paths:
                check_output(one, map(Path, [*self.input.path, pipeline.file.name]))
        elif self.restart:
            raise InputError("--restart has no effect without an output file.")

    def open_input(self, *, whole: bool) -> RecordSource:
        """The inputs, of which each must have the fields that the steps read."""
        path, own = output_file(self.output), [Path(self.pipeline.file.name)]
        own += [*Outputs(path).paths, *Outputs(trial_of(path)).paths] if path else []
        statuses = [one.stat() for one in own if one.exists()]
        for descriptor in 1, 2:  # The shell may have sent these to files.
            with contextlib.suppress(OSError):
                statuses.append(os.fstat(descriptor))

        def is_own(file: Path) -> bool:
            output = file.with_name(
                file.name.removesuffix(".partial").removesuffix(".failed.jsonl") or "_"
            )
            if self.input.format in (None, "files") and journal_of(output).exists():
                return True  # Another job's output is no document.
            return any(os.path.samestat(file.stat(), status) for status in statuses)

        fields = self.pipeline.fields
        with contextlib.ExitStack() as stack:
            source = RecordSource(self.input, fields, self.tell, whole=whole, is_own=is_own)
            for part in stack.enter_context(source).parts:
                if part.count:
                    self.pipeline.check_fields(part.fields, part.name)
            stack.pop_all()
        return source

    def run(self) -> JobSummary:
        """All that can be found wrong early is, before any model is loaded."""
        self.check_output()
        pipeline, path = self.pipeline, output_file(self.output)
        whole = bool(path or self.cluster)
        with self.open_input(whole=whole) as source:
            paths = {name: spec.find() for name, spec in pipeline.specs.items()}
            check_models(pipeline, paths)
            identity = identify(pipeline, paths) if whole else None
            if path and identity:
                if self.input.limit and _holds_more_than_a_trial(path):
                    self.tell(f"{path} stays as it is, and this trial goes to {trial_of(path)}")
                    path = trial_of(path)
                    for one in Outputs(path).paths:
                        check_output(one, map(Path, self.input.path))
                with contextlib.closing(Journal(path)) as journal:
                    return self._to_file(source, identity, Outputs(path), journal)
            target = 1 if self.output.path in _STANDARD_OUTPUT else self.output.path
            with open(target, "wb", closefd=target != 1) as file, escaped_bytes(file) as stream:
                computed = self._computed(source, source.rows(), identity, 0, None)
                with contextlib.closing(computed):
                    return self._write(source, computed, stream, lambda _: None)

    def _to_file(
        self, source: RecordSource, identity: JobIdentity, outputs: Outputs, journal: Journal
    ) -> JobSummary:
        form, path = format_of(self.output), outputs.path
        changed = "" if self.restart else journal.changes(identity, source.digest)
        # Image files are in no digest of the job. The keys of the answers have their bytes.
        same = not (self.restart or changed or self.pipeline.takes_images)
        if same and (summary := _finished(journal, outputs, form)):
            self.tell(f"{path} is up to date; --restart makes it again")
            journal.renew(identity)
            summary.failures = outputs.failures
            return summary
        if anew := not (same and journal.resumable):
            written = outputs.digests() if self.restart else _written(journal, outputs)
            outputs.check_replaceable(written, begun=self.restart or journal.begun)
            if self.restart:
                remove_answers(path)
            if changed and path.exists() and not journal.trial:
                self.tell(f"the {changed} changed, so {path} is made again")
        with contextlib.ExitStack() as stack:
            cache = None
            if self.pipeline.specs:
                answers_of(path).touch()
                outputs.share_permissions(answers_of(path))
                cache = stack.enter_context(contextlib.closing(AnswerCache(answers_of(path))))
            if anew:
                trial = bool(self.input.limit)
                journal.begin(identity, source.digest, replaceable=outputs.digests(), trial=trial)
                if cache:
                    cache.begin()
            outputs.share_permissions(journal.path)
            summary = self._complete(source, identity, outputs, journal, cache)
            if cache and not journal.trial:
                cache.prune()
        return summary

    def _complete(
        self,
        source: RecordSource,
        identity: JobIdentity,
        outputs: Outputs,
        journal: Journal,
        cache: AnswerCache | None,
    ) -> JobSummary:
        """Take the journal's job to its end."""

        def outcomes() -> Outcomes:
            rows, known = source.rows(), 0
            for pair in journal.replay(rows, self.pipeline.columns):
                known += 1
                yield pair
            if known:
                self.tell(f"resuming after {known:,} of {source.count:,} records")
            computed = self._computed(
                source, rows, identity, known, cache.recall if cache else None
            )
            with contextlib.closing(computed):
                for row, outcome in computed:
                    if cache:
                        cache.keep(outcome.answers)
                    journal.note(row, outcome)
                    yield row, outcome

        # The journal has all that counts, so each run writes both files from their start.
        with (
            outputs.unfinished(outputs.path) as file,
            outputs.unfinished(outputs.failures) as failed,
            contextlib.closing(outcomes()) as pairs,
        ):
            summary = self._write(source, pairs, file, failed.write)
            source.check_unchanged()
        output, failures = outputs.publish(journal.replaceable)
        summary.failures = outputs.failures
        counts = {name: getattr(summary, name) for name in ("written", "left_out", "failed", "cut")}
        files = {"format": format_of(self.output), "output": output, "failures": failures}
        journal.finish(files | {"records": counts})
        journal.renew(identity)
        return summary

    def _computed(
        self,
        source: RecordSource,
        rows: Iterator[Row],
        identity: JobIdentity | None,
        known: int,
        recall: Recall | None,
    ) -> Outcomes:
        if source.count == known:
            return
        with contextlib.ExitStack() as stack:
            if self.cluster and identity:
                left = (source.count or 0) - known
                pairs = outcomes_on_ray(self.cluster, self.pipeline, identity, rows, left, recall)
            else:
                flow = Flow(self.pipeline, identity.stages if identity else (), recall)
                stack.callback(flow.close)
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
            for row, (columns, error, cut, answers) in pairs:
                summary.reused += sum(answer.reused for answer in answers)
                if columns is not None:
                    try:
                        writer.write(row.values | columns)
                    except InputError as refusal:
                        error = str(refusal)
                if error is not None:
                    summary.failed += 1
                    self.report(f"{row.place}: {error}")
                    note = {"line": row.line, "error": error, "record": row.values}
                    note |= {"place": row.place} if len(source.parts) > 1 else {}
                    keep(encoded(as_json(note) + "\n"))
                else:
                    summary.written += columns is not None
                    summary.left_out += columns is None
                    summary.cut += cut
                    file.flush()
            writer.finish()
        return summary


def _holds_more_than_a_trial(output: Path) -> bool:
    """Whether a trial would replace a whole job's results, finished or not, or someone's file."""
    with contextlib.closing(Journal(output)) as journal:
        return not journal.trial and (journal.resumable or content_digest(output) is not None)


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
