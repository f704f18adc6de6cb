"""Read a graph of Dynamo's as operations and values, and write a plan back into it.

That graph still has PyTorch's own functions, so the forms of eager mode apply to it, and the
backward graph follows from them. Inductor then fuses most conversions into their neighbours.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from seer.core import torch_operators as operators
from seer.core.torch_private import has_storage, storage_address, with_stride_order
from seer.torch.layouts.forms import Form, data_operands
from seer.torch.layouts.graph import (
    Graph,
    Operation,
    Order,
    TensorSpec,
    Value,
    changes_nothing,
    leaves,
    mapped,
    packed_strides,
)
from seer.torch.passes import CHANNELS_LAST

_EXAMPLE = "example_value"
_CHANGE_METADATA = {
    *("transpose_", "t_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
}
_NO_TENSOR = TensorSpec((), (), torch.bool, torch.device("cpu"), False)


def has_plain_tensors(graph: fx.Graph) -> bool:
    """Return whether each tensor has fixed sizes, strides and a storage.

    After a `transpose_` or the like, even the earlier nodes show the tensor's last sizes. Inside a
    `torch.func` transform, tensors have no storage.
    """
    examples = leaves([node.meta.get(_EXAMPLE) for node in graph.nodes], Tensor)
    names = (getattr(node.target, "__name__", node.target) for node in graph.nodes)
    return _CHANGE_METADATA.isdisjoint(names) and all(
        item.layout == torch.strided
        and not item.is_nested
        and has_storage(item)
        and all(type(n) is int for n in item.shape)
        for item in examples
    )


def _function_and_name(node: fx.Node) -> tuple[Any, str, bool]:
    """Also return whether the function writes into its first argument."""
    function: Any = (
        getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    )
    spelled = getattr(function, "__name__", "")
    if function is getattr(operator, spelled, ...):
        spelled = f"__{spelled.rstrip('_')}__"
        name = operators.name_of(getattr(Tensor, spelled, None))
    else:
        name = operators.name_of(function)
    plain = spelled.strip("_")
    writes = plain == f"i{name}" or (spelled.endswith("_") and not spelled.endswith("__"))
    has_flag = "inplace" in getattr(getattr(function, "__code__", None), "co_varnames", ())
    if has_flag:
        index = function.__code__.co_varnames.index("inplace")
        writes = bool(node.args[index] if index < len(node.args) else node.kwargs.get("inplace"))
    return function, name, writes or name in operators.SETTERS


def _plain(item: Any) -> Any:
    """Replace fx's immutable containers by plain ones."""
    if isinstance(item, list | tuple) and not isinstance(item, torch.Size):
        return (list if isinstance(item, list) else tuple)(map(_plain, item))
    return {key: _plain(value) for key, value in item.items()} if isinstance(item, dict) else item


class FxGraph:
    """A graph of Dynamo's with fixed sizes. A node that is not known sees PyTorch's strides."""

    def __init__(self, graph: fx.Graph) -> None:
        self.nodes: dict[Operation, fx.Node] = {}
        self.fixed: set[object] = set()
        """The memory that an unknown function gets, and so may write into."""
        self._graph = graph
        self._made: dict[Value, fx.Node] = {}
        self._values: dict[fx.Node, Value] = {}
        self._successors: dict[Value, Value] = {}
        self._storages: dict[int, object] = {}
        self._unknown: set[Operation] = set()
        inputs = []
        for node in graph.nodes:
            if node.op not in ("placeholder", "get_attr"):
                self._add(node)
            elif isinstance(node.meta.get(_EXAMPLE), Tensor):
                inputs.append(self._new_value(node, node.meta[_EXAMPLE]))
        self.graph = Graph(list(self.nodes), inputs, {}, None, [], 0)

    def _new_value(self, node: fx.Node, example: Tensor) -> Value:
        storage = self._storages.setdefault(storage_address(example), object())
        value = self._values[node] = Value(TensorSpec.of(example), storage)
        self._made[value] = node
        return value

    def _current(self, item: Any) -> Any:
        value = self._values.get(item, item) if isinstance(item, fx.Node) else item
        while isinstance(value, Value) and value in self._successors:
            value = self._successors[value]
        return value

    def _add(self, node: fx.Node) -> None:
        function, name, writes = _function_and_name(node)
        args, kwargs = mapped(self._current, _plain((node.args, node.kwargs)))
        example: Any = node.meta.get(_EXAMPLE)
        first = args[0] if args else None
        call = Operation(function, name, args, kwargs, None)
        tensors = [item.meta[_EXAMPLE] for item in node.all_input_nodes if item in self._values]
        is_known = node.op == "output" or name in operators.QUERIES
        is_known |= "out" not in kwargs and operators.is_known(name)
        if writes and is_known and isinstance(first, Value):
            example = self._made[first].meta.get(_EXAMPLE, example)
            is_known = isinstance(example, Tensor) and tuple(example.shape) == first.spec.sizes
        is_alias = isinstance(example, Tensor) and storage_address(example) in self._storages
        is_first = is_alias and isinstance(first, Value) and TensorSpec.of(example) == first.spec
        if is_known and is_first and changes_nothing(call):
            self._values[node] = args[0]
            return
        result = (
            self._new_value(node, example) if isinstance(example, Tensor) else Value(_NO_TENSOR)
        )
        writes = writes and is_known and isinstance(first, Value)
        if writes:
            node.meta.setdefault(_EXAMPLE, example)
            self._successors[first] = result  # type: ignore[index]
        has_nodes = any(True for _ in leaves((args, kwargs), fx.Node))
        is_simple = is_known and not has_nodes and operators.is_replayable(name, args, tensors)
        name = name if is_simple else ""
        operation = Operation(
            function, name, args, kwargs, result, None, writes, is_alias and not writes
        )
        self.nodes[operation] = node
        if not is_known:
            self._unknown.add(operation)
            self.fixed.update(value.storage for value in operation.operands)

    def source(self, value: Value) -> fx.Node:
        """Return the node at the end of a value's chain of first operands."""
        node = self._made[value]
        while node.all_input_nodes:
            node = node.all_input_nodes[0]
        return node

    def rewrite(self, forms: dict[Operation, Form]) -> None:
        tracer = fx.proxy.GraphAppendingTracer(self._graph)
        old = set(self._graph.nodes)
        layouts: dict[Value, TensorSpec] = {}
        moved = {operation.results[0].storage for operation in forms}
        copies: dict[tuple[Value, Order | None], fx.Proxy] = {}

        def tensor(value: Value, wanted: TensorSpec | None) -> fx.Proxy:
            proxy, spec = fx.Proxy(self._made[value], tracer), layouts.get(value, value.spec)
            if wanted.order == spec.order if wanted else value not in layouts:
                return proxy
            if (key := (value, wanted and wanted.order)) not in copies:
                copies[key] = _converted(proxy, spec, wanted or value.spec, not wanted)
            return copies[key]

        for operation, node in self.nodes.items():
            form, result = forms.get(operation), operation.results[0]
            with self._graph.inserting_before(node):
                given = {value: fx.Proxy(self._made[value], tracer) for value in operation.operands}
                for value in data_operands(operation):
                    given[value] = tensor(value, form.operands.get(value) if form else None)
                if form and (form.prepare_weight or form.function is not operation.function):
                    new = self._made[result] = _traced(form, given, result).node
                    node.replace_all_uses_with(new)
                    self._graph.erase_node(node)
                elif form or any(value.storage in moved for value in operation.operands):
                    call = operation.args, operation.kwargs
                    node.args, node.kwargs = _with(call, lambda value: given[value].node)  # noqa: B023
            if operation.name in operators.SETTERS or (operation.writes and not operation.name):
                self._made[result] = given[operation.args[0]].node
            if form:
                layouts[result] = form.result(result)
            if operation in self._unknown or (operation.writes and result.spec.sizes):
                copies.clear()
        for node in set(self._graph.nodes) - old:
            node.meta.setdefault(_EXAMPLE, None)  # The caches take only methods of such nodes.


def _with(nested: Any, function: Callable[[Value], Any]) -> Any:
    return mapped(lambda item: function(item) if isinstance(item, Value) else item, nested)


def _outermost_first(spec: TensorSpec) -> tuple[list[int], list[int]]:
    """Return the permutation that makes a packed tensor contiguous, and its inverse."""
    axes = sorted(range(len(spec.sizes)), key=lambda axis: (-spec.strides[axis], -spec.sizes[axis]))
    return axes, [axes.index(axis) for axis in range(len(axes))]


def _holding_gradient(x: Any, spec: TensorSpec) -> Any:
    """Return a view whose backward gives the gradient the tensor's order."""
    if not spec.requires_grad:
        return x
    axes, inverse = _outermost_first(spec)
    return x.permute(axes).reshape(-1).view([spec.sizes[axis] for axis in axes]).permute(inverse)


def _in_order(x: Any, spec: TensorSpec) -> Any:
    """Return a copy. A permuted one may get a stride of 0 from Inductor, and look contiguous."""
    rank = len(spec.sizes)
    if spec.order != spec.with_innermost(1).order:
        axes, inverse = _outermost_first(spec)
        return x.permute(axes).contiguous().permute(inverse).clone()
    if rank == 3:
        return x.unsqueeze(2).clone(memory_format=torch.channels_last).squeeze(2)
    return x.clone(memory_format=CHANNELS_LAST[rank])


def _converted(x: Any, source: TensorSpec, target: TensorSpec, is_exact: bool) -> Any:
    x = _holding_gradient(x, source)
    if not is_exact:
        return _in_order(x, target)
    if target.strides == packed_strides(target.sizes, range(len(target.sizes))):
        return x.clone(memory_format=torch.contiguous_format)
    return x.new_empty_strided(target.sizes, target.strides).copy_(x)


def _traced(form: Form, given: dict[Value, fx.Proxy], result: Value) -> Any:
    if form.prepare_weight:
        (x, w), dtype = form.args[:2], result.spec.dtype
        sizes = (*w.spec.sizes[:2], 1, w.spec.sizes[2]) if len(w.spec.sizes) == 3 else w.spec.sizes
        last = w.spec._replace(sizes=sizes).with_innermost(1)
        given[w] = _in_order(given[w].view(-1).view(sizes).to(dtype), last)
        # Inductor chooses the strides of a tensor anew, unless it is kept for a backward pass.
        if not result.spec.requires_grad:
            given[x] = with_stride_order(given[x].to(dtype), form.operands[x].strides)
            given[w] = with_stride_order(given[w], last.strides)
    args, kwargs = _with((form.args, form.kwargs), given.__getitem__)
    y = form.function(*args, **kwargs)
    return _holding_gradient(y, form.result(result)).clone() if form.prepare_weight else y
