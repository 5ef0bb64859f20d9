"""The kernels that ggml's CUDA and Metal backends would launch for a graph.

The rules follow `ggml_cuda_try_fuse` and `ggml-metal-fusion.cpp`: the order of nodes, their edges,
use counts, output flags, shapes and strides. They leave out what a graph's author cannot change:
the card, and most conditions on the types of weights. Where tensors lie in memory is checked apart.
"""

import contextlib
import itertools
import math
import struct
from collections import Counter
from dataclasses import dataclass, field

from llamaloom.ggml.arena import operation_name
from llamaloom.ggml.library import ffi, lib, text
from llamaloom.ggml.types import I64, TYPES
from llamaloom.memory import Batch
from tests.models import loaded

VIEWS = "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"
GATES = "SWIGLU", "GEGLU", "SWIGLU_OAI"
_OUTPUT, _COMPUTE = 2, 16
# Each step of a pattern is a node's operation, then the steps that are its first sources.
# "<" is the node before the pattern, and None is anything.
_GROUPS = (
    *(("RESHAPE", "<"), ("RESHAPE", 0), ("ARGSORT", 0), ("VIEW", 2), ("GET_ROWS", 1, 3)),
    *(("RESHAPE", 4), ("SUM_ROWS", 5), ("RESHAPE", 6), ("ARGSORT", 7), ("VIEW", 8)),
    *(("GET_ROWS", 0, 9), ("FILL", 0), ("SET_ROWS", 10, 9, 11), ("RESHAPE", 12)),
)
_LATE_SOFTMAX = (
    *(("ARGSORT",), ("VIEW", 0), ("GET_ROWS", "<", 1)),
    *(("RESHAPE", 2), ("SOFT_MAX", 3), ("RESHAPE", 4)),
)
_EXPERT_SCALE = ("RESHAPE",), ("REPEAT", 0), ("GET_ROWS", 1), ("MUL", "<", 2)


@dataclass(eq=False)
class Node:
    """A copy of a ggml tensor's description, which outlasts its graph."""

    op: str
    name: str
    type: int
    ne: tuple
    nb: tuple
    parameters: bytes
    flags: int
    contiguous: bool
    offset: int
    memory: range
    src: list = field(default_factory=list, repr=False)
    view_src: "Node | None" = field(default=None, repr=False)

    def parameter(self, index, kind="i"):
        return struct.unpack_from(kind, self.parameters, 4 * index)[0]

    @property
    def launches(self):
        return self.op not in VIEWS and math.prod(self.ne) > 0 and bool(self.flags & _COMPUTE)


def describe(tensor, known):
    """The `Node` of a pointer or an address. `known` has those of the same graph."""
    t = ffi.cast("struct ggml_tensor *", tensor)
    if t and t not in known:
        start = int(ffi.cast("size_t", t.data))
        node = known[t] = Node(
            *(operation_name(t), text(t.name), t.type, tuple(t.ne), tuple(t.nb)),
            *(ffi.buffer(t.op_params)[:], t.flags, lib.ggml_is_contiguous(t), t.view_offs),
            range(start, start + lib.ggml_nbytes(t)),
        )
        node.src = [describe(one, known) for one in t.src]  # A cast is its own source.
        node.view_src = describe(t.view_src, known)
    return known.get(t)


def nodes_of(graph):
    known = {}
    return [
        describe(t, known) for t in lib.ggml_graph_nodes(graph)[0 : lib.ggml_graph_n_nodes(graph)]
    ]


def our_step(path, options, sequences=1):
    """The nodes of a step that decodes a token for each sequence, and its logits."""
    with loaded(path, n_ctx=256, n_parallel=4, **options) as model:
        runner, rows = model.runner, range(sequences)
        for position in 0, 1:
            tokens = [5 + row + position for row in rows]
            logits = runner.run(Batch(tokens, [position] * sequences, rows, rows))
        [compiled] = runner._graphs.held.values()
        return nodes_of(compiled.work.graph), logits


def their_step(path, sequences=1):
    """The same step's nodes in llama.cpp, which shows each to a callback before it computes."""
    import llama_cpp as api

    nodes, known = [], {}

    @api.ggml_backend_sched_eval_callback
    def note(tensor, asking, _):
        nodes.append(describe(tensor, known))
        return False

    with contextlib.ExitStack() as stack:
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        stack.callback(api.llama_model_free, model)
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.kv_unified = 256, sequences, True
        options.n_threads = options.n_threads_batch = 1
        options.flash_attn_type, options.cb_eval = api.LLAMA_FLASH_ATTN_TYPE_ENABLED, note
        context = api.llama_init_from_model(model, options)
        stack.callback(api.llama_free, context)
        batch = api.llama_batch_init(sequences, 0, 1)
        stack.callback(api.llama_batch_free, batch)
        batch.n_tokens = sequences
        for position in 0, 1:
            nodes.clear()
            known.clear()
            for row in range(sequences):
                batch.token[row], batch.pos[row], batch.logits[row] = 5 + row, position, True
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, row
            assert api.llama_decode(context, batch) == 0
    return nodes


class Backend:
    """A rule takes the nodes from some place on, and gives those that it fuses, if any."""

    def __init__(self, nodes):
        self.nodes = list(nodes)
        self.uses = Counter(source for node in nodes for source in node.src)

    def kernels(self):
        """A name for each launch: its operations, or for a mixture's parts what they are."""
        found, at = [], 0
        while at < len(self.nodes):
            self.before, rest = self.nodes[at - 1], self.nodes[at:]
            name, fused = next((m for m in self.matches(rest) if m[1]), ("", rest[:1]))
            if rest[0].launches:
                found.append(name or "+".join(node.op for node in fused if node.op not in VIEWS))
            at += rest.index(fused[-1]) + 1 if rest[0].launches else 1
        return found

    def is_private(self, nodes, *outputs):
        """Whether nothing else reads any of these nodes but the outputs, or what they view."""
        inner = Counter(source for node in nodes for source in node.src)
        return all(
            not node.flags & _OUTPUT
            and inner[node] == self.uses[node]
            and (not node.view_src or node.view_src in nodes or node.view_src.op == "NONE")
            for node in nodes
            if node not in outputs
        )

    def chain(self, rest, *ops):
        """Nodes of one shape, each of which only the next one reads."""
        nodes = rest[: len(ops)]
        fits = tuple(node.op for node in nodes) == ops and all(
            a in b.src[:2] and a.ne == b.ne and self.uses[a] == 1 and not a.flags & _OUTPUT
            for a, b in itertools.pairwise(nodes)
        )
        return nodes if fits else []

    def repeated(self, rest, op, most):
        """Sums or products, each of the last one and of an operand that is laid out alike."""
        count = 1
        while count < most and (pair := self.chain(rest[count - 1 :], op, op)):
            a, b = (node.src[1] for node in pair)
            if pair[1].src[0] is not pair[0] or (a.ne, a.nb, a.type) != (b.ne, b.nb, b.type):
                break
            count += 1
        return rest[:count] if count > 1 else []

    def router(self, rest, *, guards, groups):
        gating = rest[0]
        if not (nodes := _follow(rest, None, (gating.op,), ("RESHAPE", 0))):
            return []
        if (
            gating.op not in ("SOFT_MAX", "SIGMOID")
            or gating.src[1]
            or not gating.src[0].contiguous
        ):
            return []
        merits = gating
        if biased := _follow(rest[2:], gating, ("ADD", "<")):
            nodes, merits = nodes + biased, biased[0]
        if groups and (grouped := _follow(rest[len(nodes) :], merits, *_GROUPS)):
            if grouped[3].ne[0] != 2 or grouped[11].parameter(0, "f") != -math.inf:
                return []
            nodes, merits = nodes + grouped, grouped[-1]
        steps = ("ARGSORT", "<"), ("VIEW", 0), ("GET_ROWS", None, 1)
        choice = _follow(rest[len(nodes) :], merits, *steps)
        if not choice or choice[2].src[0] is not nodes[1]:
            return []
        nodes += choice
        for guard in guards:
            steps = ("RESHAPE", "<"), ("SUM_ROWS", 0), (guard, 1), ("DIV", 0, 2), ("RESHAPE", 3)
            nodes += _follow(rest[len(nodes) :], nodes[-1], *steps)
        nodes += _follow(rest[len(nodes) :], nodes[-1], ("SCALE", "<"))
        fits = nodes[-1].ne[:3] == (1, *choice[1].ne[:2])
        return nodes if fits and self.is_private(nodes, choice[1], nodes[-1]) else []

    def weighted_sum(self, rest, most):
        weighted, used = rest[0], rest[0].ne[1]
        if not (_weighs(weighted) and 2 <= used <= most):
            return []
        nodes = rest[: 2 * used]
        views, sums = ([node for node in nodes if node.op == op] for op in ("VIEW", "ADD"))
        fits = (len(views), len(sums)) == (used, used - 1)
        fits = fits and all(
            view.src[0] is weighted
            and (view.offset, view.nb[1]) == (n * weighted.nb[1], weighted.nb[2])
            and view.ne == (weighted.ne[0], weighted.ne[2], 1, 1)
            for n, view in enumerate(views)
        )
        fits = fits and [s.src[:2] for s in sums] == [
            [a, b] for a, b in zip([views[0], *sums], views[1:], strict=False)
        ]
        return nodes if fits and self.is_private(nodes, nodes[-1]) else []

    def state_write(self, rest, op):
        """A recurrent kernel can write its state to a fixed place, but not to a row by number."""
        copy = next((node for node in rest[1:] if node.launches), None)
        fits = rest[0].op == op and copy and copy.op == "CPY" and copy.src[0].view_src is rest[0]
        return [rest[0], copy] if fits else []


class Cuda(Backend):
    def __init__(self, nodes):
        super().__init__(nodes)
        # Before it runs a graph, it moves a shared expert's gate next to that of the routed ones.
        for at in range(len(nodes)):
            for other in range(at + 3, len(nodes)) if self.nodes[at].op == "MUL_MAT_ID" else ():
                shared = self.nodes[other : other + 3]
                if self.with_shared_expert(self.nodes[at : at + 3] + shared):
                    self.nodes[at + 3 : other + 3] = shared + self.nodes[at + 3 : other]
                    break

    def matches(self, rest):
        yield "gate with shared expert", self.with_shared_expert(rest)
        if _weighs(rest[0]) and self.chain(rest, "MUL", "MUL"):  # The experts have scales.
            yield "weighted sum", (after := self.weighted_sum(rest[1:], 15)) and rest[:1] + after
        yield "weighted sum", self.weighted_sum(rest, 15)
        yield "", self.state_write(rest, "GATED_DELTA_NET")
        yield "router", self.router(rest, guards=["CLAMP"], groups=True)
        yield "router", _follow(rest, self.before, *_LATE_SOFTMAX)
        yield "", self.rope_and_write(rest)
        yield "", self.repeated(rest, "ADD", 8) or self.repeated(rest, "MUL", 8)
        yield "gate", self.gate(rest)
        if self.is_fusable_product(rest[0]) and len(nodes := self.product(rest)) > 1:
            yield "", self.is_private(nodes, nodes[-1]) and nodes
        if (nodes := self.chain(rest, "RMS_NORM", "MUL", "ROPE")) and nodes[2].parameter(2) in (
            0,
            2,
        ):
            yield "", nodes + self.rope_and_write(rest[2:])[1:]
        if (nodes := self.chain(rest, "NORM", "MUL")) and _is_vector(nodes[1].src[1]):
            biased = self.chain(rest, "NORM", "MUL", "ADD")
            yield "", biased if biased and _is_vector(biased[2].src[1]) else nodes
        if (nodes := self.chain(rest, "RMS_NORM", "MUL", "ADD")) and nodes[2].src[0].contiguous:
            yield "", nodes
        for ops in (
            *(("RMS_NORM", "MUL"), ("RMS_NORM", "SCALE"), ("SCALE", "TANH", "SCALE")),
            *(("SSM_CONV", "ADD", "SILU"), ("SSM_CONV", "SILU")),
        ):
            yield "", self.chain(rest, *ops)
        for op in "SILU", "SIGMOID", "SOFTPLUS":
            if (nodes := self.chain(rest, op, "MUL")) and nodes[1].src[0].ne == nodes[1].src[1].ne:
                yield "", nodes

    def is_fusable_product(self, node):
        """Only a matrix-vector kernel takes a bias."""
        return node.op == "MUL_MAT_ID" or (node.op == "MUL_MAT" and node.ne[1] == 1)

    def product(self, rest):
        """A matrix product, with any scale and bias."""
        nodes, experts = rest[:1], rest[0].op == "MUL_MAT_ID"
        if TYPES[rest[0].src[0].type].name not in ("NVFP4", "F8_E4M3"):
            pass  # Only their kernels take a scale.
        elif experts:
            scale = _follow(rest[1:], rest[0], *_EXPERT_SCALE)
            nodes += scale if scale and scale[2].src[1] is rest[0].src[2] else []
        elif (scale := self.chain(rest, "MUL_MAT", "MUL")) and math.prod(scale[1].src[1].ne) == 1:
            nodes = scale
        biased = self.chain(rest[len(nodes) - 1 :], nodes[-1].op, "ADD_ID" if experts else "ADD")
        if biased and (experts or biased[1].src[0].ne == biased[1].src[1].ne):
            nodes += biased[1:]
        return nodes

    def gate(self, rest):
        if rest[0].op not in ("MUL_MAT", "MUL_MAT_ID"):
            return []
        gate = self.product(rest)
        up = self.product(rest[len(gate) :]) if len(rest) > 2 * len(gate) else []
        nodes = rest[: 2 * len(gate) + 1]
        fits = (
            [node.op for node in gate] == [node.op for node in up]
            and nodes[-1].op in GATES
            and nodes[-1].src[:2] == [gate[-1], up[-1]]
            and gate[0].src[1:] == up[0].src[1:]
            and gate[0].src[0].ne == up[0].src[0].ne
        )
        return nodes if fits and self.is_private(nodes, nodes[-1]) else []

    def with_shared_expert(self, rest):
        if [node.op for node in rest[:6:3]] != ["MUL_MAT_ID", "MUL_MAT"]:
            return []
        routed, shared = self.gate(rest), self.gate(rest[3:])
        fits = (
            len(routed) == len(shared) == 3
            and routed[2].op == shared[2].op
            and (routed[0].src[1].op, routed[0].src[1].src[0]) == ("RESHAPE", shared[0].src[1])
            and routed[0].src[0].ne[:2] == shared[0].src[0].ne[:2]
        )
        return routed + shared if fits else []

    def rope_and_write(self, rest):
        nodes = _follow(rest, None, ("ROPE",), ("VIEW", 0), ("SET_ROWS", 1))
        fits = nodes and nodes[1].contiguous and nodes[1].ne[0] == math.prod(nodes[0].ne[:2])
        fits = fits and nodes[2].src[1].type == I64.id and self.is_private(nodes, nodes[2])
        return nodes if fits else []


class Metal(Backend):
    def matches(self, rest):
        if (nodes := self.router(rest, guards=["CLAMP", "SCALE"], groups=False)) and (
            (nodes[2].op == "ADD") == (nodes[0].op == "SIGMOID")
        ):
            yield "router", nodes
        if (nodes := self.weighted_sum(rest, 8)) and nodes[len(nodes) // 2].op == "VIEW":
            yield "weighted sum", nodes  # It wants all the views before the first sum.
        rest = [node for node in rest if node.op not in VIEWS] or rest
        yield "", self.state_write(rest, "GATED_DELTA_NET")
        for norm, others in itertools.product(("NORM", "RMS_NORM"), (("MUL", "ADD"), ("MUL",))):
            nodes = self.chain(rest, norm, *others)
            if all(source.ne[0] == node.ne[0] for node in nodes[1:] for source in node.src[:2]):
                yield "", nodes
        yield "", self.chain(rest, "RMS_NORM", "SCALE") or self.chain(rest, "SSM_CONV", "SILU")
        yield "", self.repeated(rest, "ADD", 7)
        if nodes := self.chain(rest, "MUL_MAT", "ADD"):
            [other] = (source for source in nodes[1].src[:2] if source is not nodes[0])
            yield "", not other.name.endswith("bias") and other.ne == nodes[0].ne and nodes


def _follow(rest, before, *steps):
    """The first nodes, if they are these steps."""
    nodes = rest[: len(steps)]
    named = {"<": before, **dict(enumerate(nodes))}
    fits = len(nodes) == len(steps) and all(
        node.op == op
        and all(one is None or node.src[n] is named[one] for n, one in enumerate(sources))
        for node, (op, *sources) in zip(nodes, steps, strict=True)
    )
    return nodes if fits else []


def _weighs(node):
    """Whether it multiplies each expert's result by a number."""
    each, shares = node.src[:2]
    return (
        node.op == "MUL"
        and each.contiguous
        and shares.contiguous
        and shares.ne == (1, *node.ne[1:])
    )


def _is_vector(node):
    return math.prod(node.ne[1:]) == 1
