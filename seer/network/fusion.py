"""Turn the operations of an eager step into the kernels that `torch.compile` would run.

Convolutions, matrix products, attention and unknown operators stay as they are. The result of any
other operator is not stored but computed again by the kernels that need it, unless storing it moves
fewer bytes, or Inductor would store it for a reduction. A generated kernel is described by the
bytes that it reads and writes.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from seer.core.problem import Conv
from seer.network.allocator import Allocation
from seer.network.operators.calls import OpCall, TensorMeta, contiguous_meta, from_recorded
from seer.network.operators.kinds import MATMUL, REDUCTION, base_name, kind_of_name
from seer.network.operators.lowering import FUSED, DeviceOp, pass_op
from seer.network.step_ops import StepOp
from seer.parsing.shapes.operands import changed

_UNFUSED_KINDS = ("convolution", "attention", "recurrent", MATMUL, "other")
_ALSO_FUSED = re.compile(r"weight_norm.*|grid_sampler_2d|scalar_tensor|arange|tri[lu]|.*_like|lerp")
_NEVER_FUSED = re.compile(r"(upsample_.*(linear|cubic).d|adaptive_.*pool.d|max_pool3d.*)_backward")
"""Inductor calls PyTorch's kernels for these, or generates the same atomic additions."""
_TWO_PASSES = re.compile(r".*(batch|group)_norm(_backward)?|.*layer_norm_backward")
"""These reduce their input in one kernel, and need the result to compute theirs in a later one."""
_REUSING = re.compile(r"(silu|gelu|mish|hardswish)(_backward)?")
"""These convert their last argument to float32, and use that more than once."""
_MAX_LOADS = 4
"""Inductor gives a buffer to a result with several uses that needs more loads than this."""
_UNSPLIT_SUMS = 264
"""Inductor splits a long reduction that has fewer sums than this, twice an H100's SMs."""
_FETCH_BYTES = 64
"""What the L2 cache fetches from memory at the least."""
_OVERWRITING = ("copy", "fill", "zero")
_CHANNELS_LAST_COST = {"grouped": 1.358, "small": 0.783, "narrowing": 0.725, "other": 0.823}
"""What Inductor's `decide_layout_opt` expects of each kind of convolution in inference."""


class Flow(NamedTuple):
    """The arguments and results of the call that an operation is part of, from `OpRecorder`."""

    compiled: bool
    arguments: Any
    results: Any


@dataclass(eq=False)
class _Value:
    """The contents of a storage, until an operator overwrites them."""

    bytes: int
    is_resident: bool = False
    readers: int = 0
    sources: "Counter[_Value] | None" = None
    """While it is not stored, the bytes of each stored value that computing it reads."""
    recipe: "tuple[Counter[_Value], bool] | None" = None
    """For a buffer within one pass: its sources, and whether that pass is the backward one."""
    first: int | None = None
    last: int = 0
    """The kernels between which it takes memory."""


_Reads = list[tuple[_Value, int]]


@dataclass
class _Kernel:
    op: StepOp
    is_generated: bool = False
    reduces: bool = False
    wasted_bytes: int = 0
    sums: list[_Value] = field(default_factory=list)
    """The results of its reductions, which only a later kernel can read."""
    read: Counter[_Value] = field(default_factory=Counter)
    written: list[_Value] = field(default_factory=list)


def _conv_kind(conv: Conv) -> str:
    width = conv.c // conv.groups
    if conv.groups > 1 and width > 1:
        return "grouped"
    if max(conv.k, width) <= 64:
        return "small"
    return "narrowing" if 2 * conv.k <= width and conv.filter_size[0] > 1 else "other"


def _takes_channels_last(convs: Sequence[Conv]) -> bool:
    """Return whether Inductor runs a graph's 2D convolutions in channels-last."""
    if all(conv.pass_ == "fwd" for conv in convs):
        return sum(conv.flops * (_CHANNELS_LAST_COST[_conv_kind(conv)] - 1) for conv in convs) <= 0
    kinds = set(map(_conv_kind, convs))
    return not kinds & {"grouped", "narrowing"} and kinds != {"small"}


def _tensors(flow: Flow) -> tuple[list[Any], list[Any]]:
    """Return the storages and tensors of a call's arguments, and those of its results."""
    read: list[tuple[int, TensorMeta]] = []
    written: list[tuple[int, TensorMeta]] = []
    from_recorded(flow.arguments, read), from_recorded(flow.results, written)
    return read, written


def _operands(op: DeviceOp, flow: Flow) -> tuple[list[Any], list[Any]]:
    """Return the storages and tensors that an operation reads, and those that it writes."""
    read, written = _tensors(flow)
    if op.role == "bias":
        return (written, written) if op.call.name == "add_" else (read[:1], written[-1:])
    if op.role == "dgrad":
        return [read[0], read[2]], written[:1]
    if op.role == "wgrad":
        return read[:2], [item for item in written if len(item[1].sizes) > 1][-1:]
    name = base_name(op.call.name)
    if name in _OVERWRITING or name.endswith("_like") or name.startswith("new_"):
        return read[1:], written
    if name in ("embedding", "index", "index_select", "gather"):
        return [(read[0][0], min(read[0][1], written[0][1], key=lambda x: x.bytes))], written
    if name == "grid_sampler_2d":  # It reads four neighbours of each point.
        sampled = contiguous_meta(read[0][1].dtype, (4 * written[0][1].numel,))
        return [(read[0][0], min(read[0][1], sampled, key=lambda x: x.bytes)), read[1]], written
    return read, written


def _values(
    steps: Sequence[tuple[StepOp, Flow]], current: dict[int, _Value]
) -> Iterator[tuple[_Reads, list[_Value]]]:
    """Yield the values that each operation reads and writes, and count their readers."""
    for op, flow in steps:
        read, written = _operands(op.device_op, flow)
        reads = [(current.setdefault(key, _Value(x.bytes, True)), x.bytes) for key, x in read]
        for key, x in written:
            if (old := current.get(key)) and x.bytes < old.bytes:  # The rest of it is kept.
                reads.append((old, old.bytes - x.bytes))
            size = max(x.bytes, old.bytes if old else 0)
            current[key] = _Value(size, bool(old and old.is_resident))
        for value in {value for value, _ in reads}:
            value.readers += 1
        yield reads, [current[key] for key, _ in written]


def _sources(reads: _Reads) -> Counter[_Value]:
    total: Counter[_Value] = Counter()
    for value, size in reads:
        share = min(1, size / max(1, value.bytes))
        parts = {value: value.bytes} if value.sources is None else value.sources
        for source, part in parts.items():
            total[source] = min(source.bytes, total[source] + round(share * part))
    return total


def _loaded(sources: Counter[_Value], backward: bool) -> Counter[_Value]:
    """Replace each buffer that this pass has not stored by what it is computed from."""
    total: Counter[_Value] = Counter()
    for value, size in sources.items():
        if value.recipe and (value.sources is not None or value.recipe[1] != backward):
            parts = _loaded(value.recipe[0], backward).items()
            total |= Counter({x: part * size // value.bytes for x, part in parts})
        else:
            total |= Counter({value: size})
    return total


def _fetched_by_group_norm(call: OpCall) -> int:
    """Return the bytes that its sums fetch in channels-last, if they take one group at a time."""
    x, _, _, samples, _, positions, groups = call.args[:7]
    is_split = len(x.sizes) == 4 and samples * groups < _UNSPLIT_SUMS and groups > 1
    return int(is_split * samples * positions * groups * _FETCH_BYTES)


class _Schedule:
    """The kernels of a compiled step, in order."""

    def __init__(self, channels_last: bool) -> None:
        self.kernels: list[_Kernel] = []
        self._channels_last = channels_last
        self._converted: set[_Value] = set()

    def _use(self, read: Sequence[_Value], written: Sequence[_Value]) -> None:
        for value in written:
            value.sources, value.first = None, len(self.kernels) - 1
        for value in (*read, *written):
            value.last = len(self.kernels) - 1

    def _generate(
        self, op: StepOp, sources: Counter[_Value], written: list[_Value], reduces: bool = False
    ) -> None:
        """Add work to the last kernel if that has some of its data at hand, or to a new one."""
        for value in sources if reduces else ():
            if value.recipe and value.sources is not None and value.recipe[1] == op.backward:
                self._generate(op, value.sources, [value])
        sources, last = _loaded(sources, op.backward), self.kernels[-1] if self.kernels else None
        can_join = last and last.is_generated and (reduces or not last.reduces)
        can_join = last and can_join and sources.keys().isdisjoint(last.sums)
        at_hand = {*last.read, *last.written} if last and can_join else ()
        largest = max(sources.values(), default=0)
        is_shared = any(value in at_hand and 4 * size > largest for value, size in sources.items())
        if not (last and is_shared and last.op.backward == op.backward):
            self.kernels.append(last := _Kernel(op, is_generated=True))
        last.read |= Counter({x: size for x, size in sources.items() if x not in last.written})
        last.written += written
        last.reduces |= reduces
        last.sums += written * reduces
        self._use(list(sources), written)

    def convert_filter(self, op: StepOp, weight: _Value) -> None:
        """Copy a filter to channels-last, unless a kernel computes it anyway or has done so."""
        if weight.is_resident and weight not in self._converted:
            self._converted.add(weight)
            self._generate(op, Counter({weight: weight.bytes}), [_Value(weight.bytes)])

    def add(self, op: StepOp, compiled: bool, reads: _Reads, written: list[_Value]) -> None:
        name = base_name(op.device_op.call.name)
        kind = kind_of_name(name)
        is_unfused = kind in _UNFUSED_KINDS and not _ALSO_FUSED.fullmatch(name)
        if not compiled or is_unfused or _NEVER_FUSED.fullmatch(name):
            for value, _ in reads:
                if value.sources is not None:
                    self._generate(op, value.sources, [value])
            self.kernels.append(_Kernel(op._replace(host_calls=2) if compiled else op))
            self._use([value for value, _ in reads], written)
            return
        sources = _sources(reads)
        argument = _loaded(_sources(reads[-1:]), op.backward)
        if _REUSING.fullmatch(name) and len(argument) > _MAX_LOADS:
            size = 4 * op.device_op.call.inputs[-1].numel
            buffer = _Value(size, sources=argument, recipe=(argument, op.backward))
            sources = _sources(reads[:-1]) | Counter({buffer: size})
        if kind == REDUCTION or not written:
            self._generate(op, sources, written, reduces=True)
            return
        if _TWO_PASSES.fullmatch(name):
            self._generate(op, sources, written[1:], reduces=True)
            sources = sources | _sources([(value, value.bytes) for value in written[1:]])
        if name == "native_group_norm" and self._channels_last:
            fetched = _fetched_by_group_norm(op.device_op.call)
            self.kernels[-1].wasted_bytes += max(0, fetched - sources.total())
        result = written[0]
        result.sources = sources
        computing, readers = _loaded(sources, op.backward).total(), result.readers
        if not readers or readers * computing > computing + (1 + readers) * result.bytes:
            self._generate(op, sources, [result])
        for extra in written[1:]:  # Such as a mask, indices or statistics.
            if extra.first is None:
                extra.first = extra.last = max(0, len(self.kernels) - 1)


def _generated_op(kernel: _Kernel) -> StepOp:
    sizes = kernel.read.total() + kernel.wasted_bytes, sum(value.bytes for value in kernel.written)
    read, written = (contiguous_meta("uint8", (max(1, size),)) for size in sizes)
    # A long reduction is split, and a second kernel adds up the parts. The host also allocates.
    launches = 1 + kernel.reduces
    op = DeviceOp(OpCall(FUSED, (read,), (written,)), 1, launches=launches)
    return kernel.op._replace(device_op=op, host_calls=launches + 1, is_awaited=False)


def _has_filter_in_other_layout(op: StepOp, flow: Flow) -> bool:
    weight = _operands(op.device_op, flow)[0][1][1]
    return flow.compiled and not weight.is_contiguous(bool(op.conv and op.conv.layout == "nhwc"))


def _without_dead_code(pairs: Sequence[tuple[StepOp, Flow]], returned: set[int]) -> list[Any]:
    """Leave out the compiled operations of the forward pass whose results nothing needs."""
    needed, live = set(returned), []
    for op, flow in reversed(pairs):
        read, written = _tensors(flow)
        is_unused = written and needed.isdisjoint(dict(written))
        if op.backward or op.is_awaited or not flow.compiled or not is_unused:
            needed.update(dict(read))
            live.append((op, flow))
    return live[::-1]


def fused(
    ops: Sequence[StepOp], flows: Sequence[Flow], kept: set[int], returned: set[int] | None = None
) -> tuple[list[StepOp], list[Allocation]]:
    """Return a step with its compiled operations fused, and the tensors that it still stores.

    The storages in `kept` outlive it, and so have no `last` operation. `returned` has those that
    exist when the compiled forward pass ends, if that is known.
    """
    pairs = list(zip(ops, flows, strict=True))
    if returned is not None:
        pairs = _without_dead_code(pairs, returned) or pairs
    convs = [op.conv for op, flow in pairs if flow.compiled and op.conv and op.conv.ndim == 2]
    channels_last = bool(convs) and _takes_channels_last(convs)
    steps = []
    for op, flow in pairs:
        if flow.compiled and channels_last and op.conv and op.conv.ndim == 2:
            conv = changed(op.conv, {"layout": "nhwc"})
            op = op._replace(device_op=pass_op(conv, op.device_op.cold_share))
        if not (flow.compiled and op.device_op.role == "copy"):
            steps.append((op, flow))
    current: dict[int, _Value] = {}
    values, schedule = list(_values(steps, current)), _Schedule(channels_last)
    for (op, flow), (reads, written) in zip(steps, values, strict=True):
        if op.device_op.role == "fwd" and _has_filter_in_other_layout(op, flow):
            schedule.convert_filter(op, reads[1][0])
        schedule.add(op, flow.compiled, reads, written)
    kernels = schedule.kernels
    outliving = {current[storage] for storage in kept & current.keys()}
    allocations = [
        Allocation(value.bytes, value.first, None if value in outliving else value.last)
        for _, written in values
        for value in written
        if value.first is not None and not value.is_resident
    ]
    result = [_generated_op(kernel) if kernel.is_generated else kernel.op for kernel in kernels]
    # Before its first kernel, compiled code checks each weight and input, as for a call.
    checks = sum(value.is_resident for value in current.values())
    result[:1] = [op._replace(host_calls=op.host_calls + checks) for op in result[:1]]
    return result, allocations
