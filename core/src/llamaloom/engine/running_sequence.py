"""A request's place in the KV cache, from its admission to its end or its preemption."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count

from .multimodal.image_spans import ImageSpan
from .requests.base import Request
from .state.disk_sequence import DiskSequence

_sequence_ids = count(1 << 20)  # Lower ones are for whoever uses a runner directly.


@dataclass(eq=False)
class RunningSequence:
    """A request that has been admitted, with its sequence number in the KV cache."""

    request: Request
    sequence: int = field(default_factory=lambda: next(_sequence_ids))
    length: int = 0
    """The number of its tokens that are in the KV cache."""
    state_save_positions: set[int] = field(default_factory=set)
    """Lengths at which to keep a checkpoint. No chunk of a recurrent model runs past one."""
    fallback_positions: set[int] = field(default_factory=set)
    """Those of them from which no prompt is expected to resume."""
    cached_until: int = 0
    """The length up to which the prefix cache has been given its checkpoints."""
    last_step: int = -1
    disk: DiskSequence | None = None

    @property
    def left(self) -> int:
        return len(self.request.tokens) - self.length

    @property
    def at_branch_point(self) -> bool:
        """Whether a later prompt is expected to resume from its length."""
        length = self.length
        return length in self.state_save_positions and length not in self.fallback_positions

    @property
    def isolated(self) -> bool:
        return self.length < self.request.isolated_until

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs that its next step reads."""
        return () if self.length < self.request.num_encoder_tokens else self.request.output_names

    @property
    def step_kind(self) -> Hashable:
        """Only requests of the same kind share a step."""
        return self.output_names, self.request.short_rope

    def image_spans_in(self, count: int) -> list[ImageSpan]:
        """The image spans that its next `count` tokens are part of."""
        start, end = self.length, self.length + count
        return [span for span in self.request.image_spans if span.start < end and span.end > start]
