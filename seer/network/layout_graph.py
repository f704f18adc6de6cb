"""Build the graph of each region in a step: its calls, and the tensors that connect them."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from seer.network import layout_forms as forms
from seer.network.dataflow import ForwardCall, StoredTensor
from seer.network.operators.calls import TensorMeta
from seer.network.operators.lowering import DeviceOp
from seer.network.step_ops import StepOp, TracedStep


@dataclass(eq=False)
class GraphCall:
    """A forward call with its gradients, by the indices of their operations.

    A compiled call has none if it is fused into another one's kernel.
    """

    call: ForwardCall
    reads: list[StoredTensor]
    indices: list[int] = field(default_factory=list)
    moved: list[list[DeviceOp]] | None = None
    """What replaces each of them in channels-last, if the call can run so."""


@dataclass(eq=False)
class GraphTensor:
    """The contents of a storage until they are overwritten, as one region sees them."""

    meta: TensorMeta
    region: Hashable
    axis: int | None
    """Its channel axis, if it is written or read by a call that can move."""
    writer: GraphCall | None = None
    readers: list[GraphCall] = field(default_factory=list)
    """Those that read it in whichever layout they run in."""
    is_needed_in_default: bool = False
    keepers: list[GraphCall | None] = field(default_factory=list)
    has_gradient: bool = False

    @functools.cached_property
    def conversions(self) -> tuple[list[DeviceOp], list[DeviceOp]]:
        """The copies that take it to channels-last, and those that take it back."""
        assert self.axis is not None
        default, last = self.meta, forms.with_innermost(self.meta, self.axis)
        axes = zip(default.sizes, default.strides, last.strides, strict=True)
        if all(size == 1 or a == b for size, a, b in axes):
            return [], []
        there, back = forms.copy_op(default, last), forms.copy_op(last, default.contiguous())
        return ([there, back], [back, there]) if self.has_gradient else ([there], [back])


@dataclass
class RegionGraph:
    calls: list[GraphCall] = field(default_factory=list)
    tensors: list[GraphTensor] = field(default_factory=list)


def _channel_axis(tensor: GraphTensor, view: TensorMeta) -> int | None:
    """Return where a view has a tensor's channels, if that is a view in channels-last too."""
    if (axis := tensor.axis) is None:
        return None
    whole = tensor.meta
    if view.strides == whole.strides or (axis == 1 and view.sizes[:2] == whole.sizes[:2]):
        return axis
    old, new = (list(zip(item.sizes, item.strides, strict=True)) for item in (whole, view))
    return new.index(old[axis]) if sorted(old) == sorted(new) else None


class _GraphBuilder:
    def __init__(self, ops: Sequence[StepOp]) -> None:
        self._ops, self._is_training = ops, any(op.backward for op in ops)
        self.regions = defaultdict[Hashable, RegionGraph](RegionGraph)
        self._written: dict[int, GraphTensor] = {}
        self._inputs: dict[tuple[Hashable, StoredTensor, int, int], GraphTensor] = {}

    def _made_in(self, region: Hashable, storage: int) -> GraphTensor | None:
        tensor = self._written.get(storage)
        return tensor if tensor and tensor.region == region else None

    def _view_axis(self, region: Hashable, read: StoredTensor) -> int | None:
        tensor = self._made_in(region, read.storage)
        return _channel_axis(tensor, read.meta) if tensor else None

    def _operands(self, item: GraphCall, kind: int) -> tuple[list[StoredTensor], int]:
        """Return the operands that a call would take channels-last, and their channel axis."""
        call, reads, result = item.call, item.reads, item.call.writes[0]
        if kind in (forms.POINTWISE, forms.OTHER):
            rank = max(len(x.meta.sizes) for x in (*reads, result))
            reads = [x for x in reads if len(x.meta.sizes) == rank and all(x.meta.strides)]
            known = (self._view_axis(call.region, x) for x in reads)
            return reads, next((axis for axis in known if axis is not None), 1)
        source = self._made_in(call.region, reads[0].storage)
        if kind == forms.OWN_NORM and source and source.meta.sizes[2:] == reads[0].meta.sizes[2:]:
            # An instance norm has merged the samples with the channels.
            is_merged = reads[0].meta.sizes[0] == 1 and source.meta.numel == reads[0].meta.numel
            reads = [reads[0]._replace(meta=source.meta)] if is_merged else reads
        return reads[:1], 1

    def _read_moved(self, item: GraphCall, read: StoredTensor, axis: int) -> GraphTensor:
        region, source = item.call.region, self._written.get(read.storage)
        if source and self._view_axis(region, read) == axis:
            source.readers.append(item)
            return source
        if source:
            source.is_needed_in_default = True
        if (key := (region, read, axis, id(source))) not in self._inputs:
            has_gradient = self._is_training and bool(source)
            self._inputs[key] = GraphTensor(read.meta, region, axis, has_gradient=has_gradient)
            self.regions[region].tensors.append(self._inputs[key])
        self._inputs[key].readers.append(item)
        return self._inputs[key]

    def _writes_through_alias(self, call: ForwardCall) -> bool:
        """Return whether a call overwrites a part of a tensor, or one from outside its region."""
        result, reads = call.writes[0], call.reads
        old = self._made_in(call.region, result.storage)
        is_in_place = any(item.storage == result.storage for item in reads)
        return is_in_place and not (old and old.meta == result.meta)

    def add(self, item: GraphCall) -> None:
        call, operands, axis = item.call, list[StoredTensor](), 1
        reads, writes, kept = item.reads, call.writes, call.kept
        kind = forms.form_kind(call) if call.region is not None and reads and writes else None
        if kind and not self._writes_through_alias(call):
            operands, axis = self._operands(item, kind)
        ops = [self._ops[i] for i in item.indices]
        is_described = kind != forms.CONVOLUTION or any(op.conv for op in ops)
        if not (operands and 3 <= len(operands[0].meta.sizes) <= 5 and is_described):
            kind, operands = None, []
        for read in operands:
            self._read_moved(item, read, axis).keepers += [item] * (read.storage in kept)
        for storage in {read.storage for read in reads} - {read.storage for read in operands}:
            if source := self._written.get(storage):
                source.is_needed_in_default = True
                source.keepers += [None] * (storage in kept)
        for number, (storage, meta) in enumerate(writes):
            tensor = self._written[storage] = GraphTensor(meta, call.region, None)
            if kind and not number and len(meta.sizes) == len(operands[0].meta.sizes):
                if kind == forms.OWN_NORM:
                    tensor.meta = operands[0].meta._replace(dtype=meta.dtype).contiguous()
                tensor.axis, tensor.writer, tensor.has_gradient = axis, item, self._is_training
                tensor.keepers += [item] * (storage in kept)
                self.regions[call.region].tensors.append(tensor)
        if kind:
            rank = len(operands[0].meta.sizes)
            sizes = (x.meta.sizes for x in (*operands, *writes) if len(x.meta.sizes) == rank)
            item.moved = forms.moved_ops(
                call, kind, ops, dict.fromkeys(sizes, axis), operands[0].meta
            )
        self.regions[call.region].calls.append(item)


def _with_whole_norms(calls: Sequence[GraphCall], has_autocast: bool) -> list[GraphCall]:
    """Join each group norm with the copy and the cast of its input, which seer's does without."""
    joined: list[GraphCall] = []
    for item in calls:
        names = ["clone", *["_to_copy"] * has_autocast] * (item.call.name == "native_group_norm")
        for name in names:
            before = joined[-1].call if joined else item.call
            is_its_own = (before.name, before.region) == (name, item.call.region)
            if is_its_own and before.writes == item.reads[:1]:
                item.reads = [*before.reads, *item.reads[1:]]
                item.indices = sorted(item.indices + joined.pop().indices)
        joined.append(item)
    return joined


def region_graphs(step: TracedStep) -> list[RegionGraph]:
    """Return the regions that have a convolution in PyTorch's default layout which could move."""
    ops, calls = step.ops, {call: GraphCall(call, call.reads) for call in step.forward_calls}
    for index, op in enumerate(ops):
        if call := op.forward_call:
            calls[call].indices.append(index)
    wanted = {
        call.region
        for op in ops
        if (call := op.forward_call) and op.conv and op.conv.layout == "nchw"
        if call.region is not None and forms.form_kind(call)
    }
    builder, listed = _GraphBuilder(ops), list(calls.values()) if wanted else []
    for item in _with_whole_norms(listed, step.autocast):
        builder.add(item)
    graphs = [graph for region, graph in builder.regions.items() if region in wanted]
    for tensor in (tensor for graph in graphs for tensor in graph.tensors):
        tensor.is_needed_in_default |= not tensor.readers  # It is an output of the network.
    return graphs
