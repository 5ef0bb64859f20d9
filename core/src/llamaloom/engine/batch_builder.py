"""Builds a step's batch from scheduled tokens, draft tokens and image embeddings."""

from collections.abc import Mapping, Sequence

from ..memory import Batch, Embedded
from .multimodal.image_spans import ImageSpan, mrope_positions
from .requests.base import Floats
from .running_sequence import RunningSequence


def make_batch(
    scheduled: Mapping[RunningSequence, int],
    drafts: Mapping[RunningSequence, Sequence[int]],
    embeddings: Mapping[ImageSpan, Floats],
) -> tuple[Batch, list[range]]:
    """Return the batch, and for each request the positions whose outputs it gives."""
    tokens, positions, sequences, outputs, segments, sources = (list[int]() for _ in range(6))
    scales: list[tuple[float, ...]] = []
    spatial = any(r.request.image_spans[0].places for r in scheduled if r.request.image_spans)
    mrope: list[Sequence[int]] = []
    embedded, output_positions = [], []
    for running, count in scheduled.items():
        request, start, draft = running.request, running.length, drafts.get(running, ())
        first, end, rows = len(tokens) - start, start + count, count + len(draft)
        wanted = request.output_positions
        output_positions.append(range(max(start, wanted.start), min(end, wanted.stop) + len(draft)))
        outputs += [first + position for position in output_positions[-1]]
        tokens += request.tokens[start:end]
        tokens += draft
        positions += range(start, start + rows)
        sequences += [running.sequence] * rows
        segments += request.segments[start:end] if request.segments else [0] * rows
        sources += [request.num_encoder_tokens] * rows
        if request.scales:
            scales += [request.scales] * rows
        if spatial:
            mrope += mrope_positions(request.image_spans, range(start, start + rows))
        for span in running.image_spans_in(count) if request.image_spans else ():
            low, high = max(start, span.start), min(end, span.end)
            values = embeddings[span][low - span.start : high - span.start]
            embedded.append(Embedded(first + low, values, span.bidirectional))
            tokens[first + low : first + high] = [span.pad_token] * (high - low)
    parts = tokens, positions, sequences, outputs, segments, sources
    short_rope = next(iter(scheduled)).request.short_rope
    drafted = [running.sequence for running in drafts]
    batch = Batch(*parts, scales or None, embedded, mrope or None, short_rope, drafted)
    return batch, output_positions
